//! Special tokens give no text, and yet stop strings see them.

use ferrofuse_lm::{ChatFormat, Conversation, Message, ReplyPart, TextStream};

use crate::fixtures::with_template;

/// A stop string, and the text that is left of `ab<turn>cd<s>ef`.
const CASES: [(&str, &str); 9] = [
    ("<turn>", "ab"),
    ("<s>", "abcd"),
    ("b<turn>c", "a"),
    ("<turn>cd<s>", "ab"),
    ("d<", "abc"),
    (">e", "abcd"),
    ("bc", "a"),
    ("b<turn>x", "abcdef"),
    ("f<turn>", "abcdef"),
];

#[test]
fn stop_strings_see_special_tokens_in_a_completion_and_in_a_chat() {
    let generator = with_template("Hi", &[]);
    let (tokenizer, format) = (generator.tokenizer(), ChatFormat::new(&generator));
    let tokens = tokenizer.encode_verbatim("ab<turn>cd<s>ef").unwrap();
    let pieces = |stream: &mut TextStream| {
        let pieces: Vec<String> = tokens.iter().map(|&token| stream.push(token).unwrap()).collect();
        [pieces, vec![stream.finish().unwrap()]].concat()
    };
    for (stop, expected) in CASES {
        let conversation = Conversation::new(vec![Message::user("")]).stop(vec![stop.to_owned()]);
        let mut stream = TextStream::new(tokenizer, &conversation.stop);
        assert_eq!((&*pieces(&mut stream).concat(), stream.stopped()), (expected, expected.len() < 6), "{stop}");

        let mut parser = format.request(&conversation).unwrap().1;
        let mut stream = parser.text_stream(tokenizer);
        let mut parts: Vec<ReplyPart> = pieces(&mut stream).iter().flat_map(|piece| parser.push(piece)).collect();
        parts.extend(parser.finish());
        let content = |part| if let ReplyPart::Content(text) = part { text } else { panic!("{part:?}") };
        let (text, stopped) = (parts.into_iter().map(content).collect::<String>(), parser.is_done());
        assert_eq!((&*text, stopped), (expected, expected.len() < 6), "{stop} in a chat");
    }
}

#[test]
fn a_stop_takes_effect_at_its_last_token_and_frees_what_was_held() {
    let generator = with_template("Hi", &[]);
    for (stops, text, expected) in [(["ax", "<turn>"], "a<turn>", "a"), (["zz", "z<s>"], "qzz", "q")] {
        let mut stream = TextStream::new(generator.tokenizer(), &stops.map(str::to_owned));
        let tokens = generator.tokenizer().encode_verbatim(text).unwrap();
        let text: String = tokens.into_iter().map(|token| stream.push(token).unwrap()).collect();
        assert_eq!((&*text, stream.stopped()), (expected, true));
    }
}
