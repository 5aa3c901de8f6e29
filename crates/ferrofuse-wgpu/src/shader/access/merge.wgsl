// Replaces part of a word whose other parts belong to other threads.
atomicAnd(&$word, others);
atomicOr(&$word, bits << shift);
