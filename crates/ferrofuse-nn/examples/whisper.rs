//! Transcribes English speech with Whisper-tiny, from its own log-mel front end.
//!
//!     hf download openai/whisper-tiny --local-dir whisper-tiny
//!     cargo run --release -p ferrofuse-nn --example whisper -- whisper-tiny speech.wav

use std::path::Path;

use ferrofuse::fast::{AttentionOptions, scaled_dot_product_attention};
use ferrofuse::fft::{self, FftOptions, StftOptions};
use ferrofuse::{Array, ConvOptions, DType, concatenate, eval, s, r#where};
use ferrofuse_nn::activations::gelu;
use ferrofuse_nn::{Conv1d, Embedding, LayerNorm, Linear, Module};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type KeysAndValues = [Array; 2];

const RATE: usize = 16_000;
/// The model hears 30 seconds at a time.
const CHUNK: usize = 30 * RATE;
const MELS: usize = 80;
const WIDTH: usize = 384;
const HEADS: usize = 6;
const LAYERS: usize = 4;
const MAX_TOKENS: usize = 448;
const VOCABULARY: usize = 51_865;
/// Start of transcript, English, transcribe, no timestamps.
const PROMPT: [i32; 4] = [50_258, 50_259, 50_359, 50_363];
const END: i32 = 50_257;
const F32: DType = DType::F32;

/// The mean of the channels, at 16 kHz.
fn read_wav(path: &str) -> Result<Array> {
    let mut file = hound::WavReader::open(path).map_err(|error| format!("{path}: {error}"))?;
    let spec = file.spec();
    let full_scale = 2f32.powi(i32::from(spec.bits_per_sample) - 1);
    let samples: hound::Result<Vec<f32>> = match spec.sample_format {
        hound::SampleFormat::Float => file.samples().collect(),
        hound::SampleFormat::Int => file.samples().map(|x| x.map(|x: i32| x as f32 / full_scale)).collect(),
    };
    let mono = Array::from_slice(&samples?, &[file.duration(), spec.channels.into()]).mean(1);
    let length = (mono.size() * RATE).div_ceil(spec.sample_rate.max(1) as usize);
    Ok(fft::irfft_with(&fft::rfft(&mono, 0), 0, FftOptions::new().length(length)) * length / mono.size())
}

/// `[1, 3000, MELS]`: the power in triangular bands on Slaney's mel scale, every 10 ms.
fn log_mel(audio: &Array) -> Array {
    let options = StftOptions::new(400).hop_length(160).window(&Array::hanning(401, F32).slice(s![..400]));
    let power = fft::stft(&audio.pad(&[(0, CHUNK - audio.size())]), &options).slice(s![.., ..-1]).abs().square();

    // The scale is linear up to 1 kHz, which is 15 mels, and logarithmic from there.
    let step = 6.4f64.ln() / 27.0;
    let mels = Array::linspace(0.0, 15.0 + 8f64.ln() / step, MELS + 2, F32).expand_dims(1);
    let edges = r#where(&mels.less(15), &mels * (1000.0 / 15.0), ((&mels - 15) * step).exp() * 1000);
    let [low, peak, high] = [0, 1, 2].map(|first| edges.slice(s![first..first + MELS]));
    let hertz = fft::rfftfreq(400, 1.0 / RATE as f64);
    let bands = ((&hertz - &low) / (&peak - &low)).minimum((&high - &hertz) / (&high - &peak)).maximum(0);

    let log = (bands * 2 / (high - low)).matmul(&power).maximum(1e-10).log10();
    ((log.maximum(log.max(..) - 8) + 4) / 4).t().expand_dims(0)
}

fn norm() -> LayerNorm {
    LayerNorm::new(WIDTH, 1e-5, F32)
}

#[derive(Clone, Module)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    out_proj: Linear,
}

impl Attention {
    fn new() -> Attention {
        let [q_proj, k_proj, v_proj, out_proj] =
            [true, false, true, true].map(|bias| Linear::zeros(WIDTH, WIDTH, bias, F32));
        Attention { q_proj, k_proj, v_proj, out_proj }
    }

    fn heads(projection: &Linear, x: &Array) -> Array {
        projection.forward(x).unflatten(2, &[HEADS, WIDTH / HEADS]).swapaxes(1, 2)
    }

    fn keys_and_values(&self, x: &Array) -> KeysAndValues {
        [&self.k_proj, &self.v_proj].map(|projection| Attention::heads(projection, x))
    }

    fn forward(&self, x: &Array, [keys, values]: &KeysAndValues, options: AttentionOptions) -> Array {
        let mixed = scaled_dot_product_attention(&Attention::heads(&self.q_proj, x), keys, values, &options);
        self.out_proj.forward(&mixed.swapaxes(1, 2).flatten_axes(2, 3))
    }
}

/// A layer of the encoder or, with attention to the encoder's result, of the decoder.
#[derive(Clone, Module)]
struct Layer {
    self_attn_layer_norm: LayerNorm,
    self_attn: Attention,
    encoder_attn_layer_norm: Option<LayerNorm>,
    encoder_attn: Option<Attention>,
    final_layer_norm: LayerNorm,
    fc1: Linear,
    fc2: Linear,
}

impl Layer {
    fn new(decodes: bool) -> Layer {
        Layer {
            self_attn_layer_norm: norm(),
            self_attn: Attention::new(),
            encoder_attn_layer_norm: decodes.then(norm),
            encoder_attn: decodes.then(Attention::new),
            final_layer_norm: norm(),
            fc1: Linear::zeros(WIDTH, 4 * WIDTH, true, F32),
            fc2: Linear::zeros(4 * WIDTH, WIDTH, true, F32),
        }
    }

    fn encode(&self, x: Array) -> Array {
        let normed = self.self_attn_layer_norm.forward(&x);
        self.mlp(x + self.self_attn.forward(&normed, &self.self_attn.keys_and_values(&normed), AttentionOptions::new()))
    }

    fn decode(&self, x: Array, cache: &mut KeysAndValues, heard: &KeysAndValues) -> Array {
        let normed = self.self_attn_layer_norm.forward(&x);
        let new = self.self_attn.keys_and_values(&normed);
        *cache = [0, 1].map(|part| concatenate(&[&cache[part], &new[part]], 2));
        let mut x = x + self.self_attn.forward(&normed, cache, AttentionOptions::new().causal());
        if let (Some(norm), Some(attention)) = (&self.encoder_attn_layer_norm, &self.encoder_attn) {
            x += attention.forward(&norm.forward(&x), heard, AttentionOptions::new());
        }
        self.mlp(x)
    }

    fn mlp(&self, x: Array) -> Array {
        self.fc2.forward(&gelu(&self.fc1.forward(&self.final_layer_norm.forward(&x)))) + x
    }
}

#[derive(Clone, Module)]
struct Encoder {
    conv1: Conv1d,
    conv2: Conv1d,
    embed_positions: Embedding,
    layers: Vec<Layer>,
    layer_norm: LayerNorm,
}

#[derive(Clone, Module)]
struct Decoder {
    embed_tokens: Embedding,
    embed_positions: Embedding,
    layers: Vec<Layer>,
    layer_norm: LayerNorm,
}

#[derive(Clone, Module)]
struct Whisper {
    encoder: Encoder,
    decoder: Decoder,
}

impl Whisper {
    fn load(folder: &Path) -> Result<Whisper> {
        let conv = |inputs: usize, stride: usize| {
            Conv1d::new(Array::zeros(&[WIDTH, 3, inputs], F32), Some(Array::zeros(&[WIDTH], F32)))
                .options(ConvOptions::new().stride([stride]).padding([1]))
        };
        let encoder = Encoder {
            conv1: conv(MELS, 1),
            conv2: conv(WIDTH, 2),
            embed_positions: Embedding::zeros(1500, WIDTH, F32),
            layers: vec![Layer::new(false); LAYERS],
            layer_norm: norm(),
        };
        let decoder = Decoder {
            embed_tokens: Embedding::zeros(VOCABULARY, WIDTH, F32),
            embed_positions: Embedding::zeros(MAX_TOKENS, WIDTH, F32),
            layers: vec![Layer::new(true); LAYERS],
            layer_norm: norm(),
        };
        let mut model = Whisper { encoder, decoder };
        model
            .load_pretrained_with(folder, |name, tensor| Some((name.replace("model.", ""), tensor)))?
            .require_complete()?;
        Ok(model)
    }

    /// Greedy decoding. `suppressed` holds the tokens that may not come first, and those that may not come at all.
    fn transcribe(&self, audio: &Array, suppressed: &[Array; 2]) -> Result<Vec<u32>> {
        let Whisper { encoder, decoder } = self;
        let x = gelu(&encoder.conv2.forward(&gelu(&encoder.conv1.forward(&log_mel(audio)))));
        let x = &x + encoder.embed_positions.forward(&Array::arange(x.dim(1)));
        let encoded = encoder.layer_norm.forward(&encoder.layers.iter().fold(x, |x, layer| layer.encode(x)));
        let listeners = decoder.layers.iter().flat_map(|layer| &layer.encoder_attn);
        let heard: Vec<KeysAndValues> = listeners.map(|attention| attention.keys_and_values(&encoded)).collect();
        eval(&heard)?;

        let mut caches = vec![[0, 1].map(|_| Array::zeros(&[1, HEADS, 0, WIDTH / HEADS], F32)); LAYERS];
        let (mut tokens, mut seen) = (PROMPT.to_vec(), 0);
        while tokens.len() < MAX_TOKENS {
            let mut x = decoder.embed_tokens.forward(&Array::from_slice(&tokens[seen..], &[1, tokens.len() - seen]))
                + decoder.embed_positions.forward(&Array::arange(tokens.len()).slice(s![seen..]));
            for ((layer, cache), heard) in decoder.layers.iter().zip(&mut caches).zip(&heard) {
                x = layer.decode(x, cache, heard);
            }
            let logits = decoder.embed_tokens.as_linear(&decoder.layer_norm.forward(&x.slice(s![0, -1..])));
            let forbid = |logits: Array, tokens: &Array| logits.scatter(1, &[tokens], f32::NEG_INFINITY);
            let next = suppressed[seen.min(1)..].iter().fold(logits, forbid).argmax(..);
            eval(&(&next, &caches))?;
            seen = tokens.len();
            match next.item::<i32>()? {
                END => break,
                token => tokens.push(token),
            }
        }
        Ok(tokens[PROMPT.len()..].iter().map(|&token| token as u32).collect())
    }
}

fn main() -> Result<()> {
    let [_, folder, wav] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: whisper FOLDER WAV".into());
    };
    let (folder, audio) = (Path::new(folder), read_wav(wav)?);
    audio.check()?;
    let (model, tokenizer) = (Whisper::load(folder)?, tokenizers::Tokenizer::from_file(folder.join("tokenizer.json"))?);
    let settings: serde_json::Value = serde_json::from_slice(&std::fs::read(folder.join("generation_config.json"))?)?;
    let listed = |key: &str| {
        serde_json::from_value::<Vec<i32>>(settings[key].clone()).map(|ids| Array::from_slice(&ids, &[ids.len()]))
    };
    let suppressed = [listed("begin_suppress_tokens")?, listed("suppress_tokens")?];
    for start in (0..audio.size()).step_by(CHUNK) {
        let tokens = model.transcribe(&audio.slice(s![start..start + CHUNK]), &suppressed)?;
        eprintln!("{tokens:?}");
        println!("{}", tokenizer.decode(&tokens, true)?.trim());
    }
    Ok(())
}
