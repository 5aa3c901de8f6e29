//! Streams a model's reply: `cargo run --release -p ferrofuse-lm --example reply -- FOLDER "Why is the sky blue?"`.

use std::io::Write;

use ferrofuse_lm::{ChatOptions, Generator, LoadOptions, Message};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, folder, question] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a model's folder and a question".into());
    };
    let mut generator = Generator::load(folder, &LoadOptions::default())?;
    let prompt = generator.chat_prompt(&[Message::user(question)], &ChatOptions::default())?;
    for piece in generator.generate(&prompt, &generator.default_options())? {
        print!("{}", piece?);
        std::io::stdout().flush()?;
    }
    println!();
    Ok(())
}
