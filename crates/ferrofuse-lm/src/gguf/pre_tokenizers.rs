//! The ways to split a text into words before byte-level BPE, by the names that `tokenizer.ggml.pre` gives them.

use super::Metadata;
use crate::Result;

const CONTRACTIONS: &str = r"'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD]";
/// The one character, usually a space, that may join the word after it.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const PUNCTUATION: &str = r" ?[^\s\p{L}\p{N}]+";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const DIGITS: &str = r"\p{N}+";
const UP_TO_THREE_DIGITS: &str = r"\p{N}{1,3}";
const THREE_ASCII_DIGITS: &str = "[0-9][0-9][0-9]";
const BLOOM: &str = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+";
/// llama.cpp tells upper from lower case in ASCII alone. Any other letter counts as both.
const UPPER: &str = r"[[\p{L}\p{M}]&&[^a-z]]";
const LOWER: &str = r"[[\p{L}\p{M}]&&[^A-Z]]";

/// In llama.cpp, a range never matches the white space that lies within it.
const DEEPSEEK_SCRIPTS: &str = r"[[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]&&\S]+";
const DEEPSEEK_PUNCTUATION: &str = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+";
/// The letters that have a case, as DeepSeek LLM's tokenizer lists them.
const DEEPSEEK_LETTERS: &str = concat!(
    r"A-Za-z\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293}\x{295}-\x{2AF}",
    r"\x{370}-\x{373}\x{376}\x{377}\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A}\x{38C}\x{38E}-\x{3A1}\x{3A3}-\x{3F5}",
    r"\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556}\x{10A0}-\x{10C5}\x{13A0}-\x{13F5}\x{13F8}-\x{13FD}",
    r"\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF}\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-\x{1D9A}\x{1E00}-\x{1F15}",
    r"\x{1F18}-\x{1F1D}\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}\x{1F59}\x{1F5B}\x{1F5D}\x{1F5F}-\x{1F7D}",
    r"\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4}\x{1FC6}-\x{1FCC}\x{1FD0}-\x{1FD3}\x{1FD6}-\x{1FDB}",
    r"\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}\x{1FF6}-\x{1FFC}\x{2102}\x{2107}\x{210A}-\x{2113}\x{2115}\x{2119}-\x{211D}",
    r"\x{2124}\x{2126}\x{2128}\x{212A}-\x{212D}\x{212F}-\x{2134}\x{2139}\x{213C}-\x{213F}\x{2145}-\x{2149}\x{214E}",
    r"\x{2183}\x{2184}\x{2C00}-\x{2C7B}\x{2C7E}-\x{2CE4}\x{2CEB}-\x{2CEE}\x{2CF2}\x{2CF3}\x{A640}-\x{A66D}",
    r"\x{A680}-\x{A69B}\x{A722}-\x{A76F}\x{A771}-\x{A787}\x{A78B}-\x{A78E}\x{AB70}-\x{ABBF}\x{FB00}-\x{FB06}",
    r"\x{FB13}-\x{FB17}\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A}\x{10400}-\x{1044F}\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}",
    r"\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}",
);

/// What a name stands for.
pub(super) struct PreTokenizer {
    /// Each splits the pieces that those before it left: into its matches, and what lies between them.
    pub patterns: Vec<String>,
    /// Whether a word that is a token becomes that token, whatever the merges would make of it.
    pub ignores_merges: bool,
    /// Whether a text starts with a token, unless the file says.
    pub adds_bos: bool,
}

/// The pre-tokenizer of a file. One from before May 2024 names none.
pub(super) fn of(metadata: Metadata) -> Result<PreTokenizer> {
    let key = "tokenizer.ggml.pre";
    let name = metadata.text(key).filter(|name| !name.is_empty()).unwrap_or("default");
    let unknown = || metadata.error(key, format!("is `{name}`, a way to split text that is not supported"));
    let adds_bos = matches!(
        name,
        "llama3"
            | "llama-v3"
            | "llama-bpe"
            | "falcon3"
            | "falcon-h1"
            | "midm-2.0"
            | "jina-v5-nano"
            | "lfm2"
            | "tekken"
            | "pixtral"
    );
    let ignores_merges = adds_bos || matches!(name, "minicpm5" | "glm4" | "glm5");
    Ok(PreTokenizer { patterns: patterns(name).ok_or_else(unknown)?, ignores_merges, adds_bos })
}

fn patterns(name: &str) -> Option<Vec<String>> {
    let words = |digits: &str| format!(r"{CONTRACTIONS}|{LEAD}\p{{L}}+|{digits}|{PUNCTUATION}[\r\n]*|{SPACES}");
    let cased_words = |suffix: &str, digits: &str| {
        let letters = format!("{LEAD}{UPPER}*{LOWER}+{suffix}|{LEAD}{UPPER}+{LOWER}*{suffix}");
        format!(r"{letters}|{digits}|{PUNCTUATION}[\r\n/]*|{SPACES}")
    };
    let list = |patterns: &[&str]| patterns.iter().map(|&pattern| pattern.to_owned()).collect();
    Some(match name {
        "default" => list(&[r"[\p{P}$+<=>^~|]+", GPT2, DIGITS, THREE_ASCII_DIGITS]),
        "falcon" => list(&[r"[\p{P}$+<=>^~|`]+", GPT2, THREE_ASCII_DIGITS]),
        "gpt-2" | "phi-2" | "mpt" | "olmo" | "jais" | "gigachat" | "a.x-4.0" | "mellum" | "exaone4" | "trillion"
        | "granite-docling" => list(&[GPT2]),
        "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b" | "mellum2" => {
            list(&[DIGIT, GPT2])
        }
        "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "falcon-h1" | "midm-2.0" | "jina-v5-nano" | "lfm2"
        | "smaug-bpe" | "dbrx" | "chatglm-bpe" | "glm4" | "glm5" => vec![words(UP_TO_THREE_DIGITS)],
        "qwen2" | "deepseek-r1-qwen" | "kormo" | "f2llmv2" | "domyn-edge" | "megrez" | "stablelm2" | "hunyuan"
        | "solar-open" | "grok-2" => vec![words(DIGIT)],
        "qwen35" => vec![format!(
            r"{CONTRACTIONS}|{LEAD}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
        )],
        "minicpm5" => list(&[UP_TO_THREE_DIGITS, &words(DIGITS)]),
        "seed-coder" => vec![format!(r"{CONTRACTIONS}|{LEAD}\p{{L}}+|{DIGIT}|{PUNCTUATION}|{SPACES}")],
        "ufakzeka" => vec![format!(r"{LEAD}\p{{L}}+|{DIGIT}|{PUNCTUATION}[\r\n]*|{SPACES}")],
        "tekken" | "pixtral" => vec![cased_words("", DIGIT)],
        "gpt-4o" | "llama4" | "kanana2" | "talkie" | "inkling2" | "minimax-m2" => {
            vec![cased_words(&format!("(?:{CONTRACTIONS})?"), UP_TO_THREE_DIGITS)]
        }
        "bloom" | "poro-chat" | "gpt3-finnish" => list(&[BLOOM]),
        "viking" => list(&[BLOOM, DIGIT]),
        "deepseek-coder" => list(&[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS, DIGIT]),
        "deepseek-llm" => {
            let letters = format!(r"\s?[{DEEPSEEK_LETTERS}]+");
            list(&[r"[\r\n]", &letters, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_SCRIPTS, DIGITS])
        }
        "deepseek-v3" | "hunyuan-dense" | "joyai-llm" | "hy_v4" => {
            let words = r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*";
            list(&[UP_TO_THREE_DIGITS, r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+", &format!("{words}|{SPACES}")])
        }
        _ => return None,
    })
}
