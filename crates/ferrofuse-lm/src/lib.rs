//! Language models on ferrofuse: checkpoints, generation and chat.
