// Replaces part of a word in one step, so that of two racing values one stays whole.
var seen = atomicLoad(&$word);
loop {
    let attempt = atomicCompareExchangeWeak(&$word, seen, (seen & others) | (bits << shift));
    if attempt.exchanged {
        break;
    }
    seen = attempt.old_value;
}
