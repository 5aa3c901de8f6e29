//! Images, against what `scripts/make_image_fixtures.py` records of transformers.

use std::fs;
use std::path::Path;

use ferrofuse::{Array, Device, io};
use ferrofuse_lm::{
    ChatFormat, ChatOptions, Conversation, Draft, Engine, EngineOptions, Generator, Image, LoadOptions, Message, Model,
    Request, Result, Session, convert,
};
use serde_json::json;
use tempfile::TempDir;

use crate::engine::{engine, run, run_one, tokens};
use crate::fixtures::{assert_close, assert_fails, copy, edit, folder, generator, in_f32, reference, unwatched};

const MODEL: &str = "qwen3.5-vision";
/// Its indexer rotates a block by an earlier token's position, and its n-grams need the ids of images' tokens.
const SPARSE: &str = "qwen4-exp-vision";
const GGUF: &str = "qwen3.5-vision-gguf";
const IMAGE_TOKEN: u32 = 277;
const NEW_TOKENS: usize = 12;

fn image(name: &str) -> Image {
    Image::open(folder("images").join(name)).unwrap()
}

/// With `rgba.png` first, it is the one that transformers answered.
fn question(first: &str) -> Message {
    let mut message = Message::user("");
    for (text, name) in [("Here is one picture, for a start: ", first), (" and ", "small.jpg")] {
        message.content += text;
        message.images.push((message.content.len(), image(name)));
    }
    message.content += "Compare.";
    message
}

fn request(generator: &Generator, messages: &[Message]) -> Result<Request> {
    let mut conversation = Conversation::default();
    conversation.messages = messages.to_vec();
    let (mut request, _) = ChatFormat::new(generator).request(&conversation)?;
    (request.max_tokens, request.end_tokens) = (Some(NEW_TOKENS), Vec::new());
    Ok(request)
}

/// The logits of the prompt, and then of each decode step.
#[track_caller]
fn assert_as_transformers(generator: &Generator, name: &str) {
    let (tokens, expected) = reference(name);
    let (prompt, images) = generator.chat_prompt_with_images(&[question("rgba.png")], &ChatOptions::default()).unwrap();
    assert_eq!(prompt, tokens[..tokens.len() + 1 - NEW_TOKENS]);
    let mut session = Session::new(generator.model(), 1).unwrap();
    session.set_images(vec![images]);
    let mut rest = &expected[..];
    for part in [&prompt[..]].into_iter().chain(tokens[prompt.len()..].chunks(1)) {
        let logits: Vec<f32> = session.logits(&[part]).unwrap().to_vec().unwrap();
        assert_close(&logits, rest.split_off(..logits.len()).unwrap());
    }
}

/// transformers' reply, and the log-probability of each of its tokens.
fn expected_reply(name: &str) -> (Vec<u32>, Vec<f32>) {
    let (tokens, logits) = reference(name);
    let best = |row: &[f32]| {
        let (token, most) = (0..).zip(row).max_by(|a, b| a.1.total_cmp(b.1)).unwrap();
        (token, -row.iter().map(|logit| (logit - most).exp()).sum::<f32>().ln())
    };
    logits.chunks(logits.len() / tokens.len()).skip(tokens.len() - NEW_TOKENS).map(best).unzip()
}

fn pixel_values(model: &Model, image: Image) -> Result<Array> {
    model.place_images(&mut vec![IMAGE_TOKEN], IMAGE_TOKEN, &[image])?[0].pixel_values()
}

#[test]
fn two_images_between_texts_give_transformers_logits() {
    for name in [MODEL, SPARSE] {
        assert_as_transformers(&generator(folder(name)), name);
    }
}

#[test]
fn a_gguf_file_finds_its_mmproj_and_converting_keeps_the_tower() {
    // An mmproj file does not say how large an image may be, and the fixture's are far smaller than the usual.
    let sizes = json!({"size": {"shortest_edge": 160, "longest_edge": 800}});
    let (from_gguf, from_folder) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    convert(folder(GGUF).join("model-BF16.gguf"), &from_gguf, &in_f32(), unwatched).unwrap();
    edit(&from_gguf, "preprocessor_config.json", sizes);
    convert(folder(MODEL), &from_folder, &in_f32(), unwatched).unwrap();
    for converted in [&from_gguf, &from_folder] {
        assert_as_transformers(&generator(converted), MODEL);
    }
    let tower = |folder: &Path| {
        let tensors = io::load_safetensors(folder.join("model.safetensors")).unwrap().into_iter();
        let mut shapes: Vec<_> = tensors.map(|(name, tensor)| (name, tensor.shape().to_vec())).collect();
        shapes.retain(|(name, _)| name.contains("visual"));
        shapes.sort();
        shapes
    };
    assert_eq!(tower(from_gguf.path()), tower(&folder(MODEL)));

    let (apart, mut options) = (copy(GGUF), in_f32());
    let (model, tower) = (apart.path().join("model-BF16.gguf"), apart.path().join("tower.bin"));
    fs::rename(apart.path().join("mmproj-BF16.gguf"), &tower).unwrap();
    assert_fails(Model::load(&model, &options).unwrap().check_images(), "--mmproj");
    options.mmproj = Some(model.clone());
    assert_fails(Model::load(&model, &options), "no mmproj file");
    assert_fails(Model::load(folder(GGUF), &in_f32()), "model-BF16.gguf");
    assert_fails(Model::load(folder(GGUF).join("mmproj-BF16.gguf"), &in_f32()), "this is a vision tower");
    (options.mmproj, options.max_image_tokens) = (Some(tower), Some(50));
    let reply = |generator: &Generator| {
        let request = request(generator, &[Message::user("?").with_image(image("rgb.png"))]).unwrap();
        let mut session = Session::new(generator.model(), 1).unwrap();
        session.set_images(vec![request.images]);
        session.logits(&[&request.prompt]).unwrap().to_vec::<f32>().unwrap()
    };
    assert_close(&reply(&Generator::load(&model, &options).unwrap()), &reply(&generator(folder(MODEL))));
}

#[test]
fn every_kind_of_file_gives_the_pixel_values_of_transformers_processor() {
    const DEVIATIONS: [f32; 3] = [0.3, 0.25, 0.5];
    let model = Model::load(folder(MODEL), &in_f32()).unwrap();
    for (name, expected) in io::load_safetensors(folder("images/expected.safetensors")).unwrap() {
        let actual = pixel_values(&model, image(&name)).unwrap();
        assert_eq!(actual.shape(), expected.shape(), "{name}");
        let errors = ((actual - expected) * Array::from(DEVIATIONS) * 255.0).abs().to_vec::<f32>().unwrap();
        let worst = errors.into_iter().fold(0.0, f32::max).round();
        assert!(worst <= 2.0, "{name} is off by {worst}/255");
    }
}

#[test]
fn replies_are_transformers_in_a_batch_in_uneven_passes_preempted_and_with_drafts() {
    let (generator, (reply, logprobs)) = (generator(folder(MODEL)), expected_reply(MODEL));
    let mut asked = request(&generator, &[question("rgba.png")]).unwrap();
    asked.logprobs = Some(0);
    let mut cut = asked.clone();
    // A hybrid model's pass ends at each branch.
    cut.branches =
        vec![cut.images[0].positions().start + 3, cut.images[0].positions().end - 5, cut.images[1].positions().end - 1];
    let text = request(&generator, &[Message::user("Hello")]).unwrap();
    let alone = tokens(&run_one(&mut engine(generator.model(), None), &text));
    let mut requests = vec![text, asked.clone(), cut, asked];
    requests.iter_mut().enumerate().for_each(|(index, request)| request.cache_salt = index.to_string());
    requests.iter_mut().skip(1).for_each(|request| request.max_tokens = Some(100));

    for (bytes, draft) in [(4 << 20, Draft::None), (160 << 10, Draft::None), (4 << 20, Draft::Lookup)] {
        let mut options = EngineOptions::default();
        (options.cache_bytes, options.max_sequences, options.draft) = (Some(bytes), Some(4), draft);
        let mut engine = Engine::new(generator.model(), &options).unwrap();
        let replies = run(&mut engine, &requests);
        assert_eq!(tokens(&replies[0]), alone);
        for outputs in &replies[1..] {
            assert_eq!((&tokens(outputs)[..NEW_TOKENS], tokens(outputs)), (&reply[..], tokens(&replies[1])));
            let chosen = outputs[..NEW_TOKENS].iter().map(|output| output.logprobs.as_ref().unwrap().chosen);
            assert_close(&chosen.collect::<Vec<_>>(), &logprobs);
        }
        assert_eq!(engine.stats().preemptions > 0, bytes < 1 << 20, "{:?}", engine.stats());
    }
}

#[test]
fn an_indexer_knows_positions_from_the_pass_before() {
    let (generator, (reply, logprobs)) = (generator(folder(SPARSE)), expected_reply(SPARSE));
    let mut request = request(&generator, &[question("rgba.png")]).unwrap();
    let (first, second) = (request.images[0].positions(), request.images[1].positions());
    (request.logprobs, request.branches) =
        (Some(0), vec![first.start + 1, first.start + 20, first.end, second.end + 1]);
    let outputs = run_one(&mut engine(generator.model(), None), &request);
    assert_eq!(tokens(&outputs), reply);
    assert_close(&Vec::from_iter(outputs.iter().map(|output| output.logprobs.as_ref().unwrap().chosen)), &logprobs);
}

#[test]
fn a_prefix_is_reused_only_with_the_same_pixels() {
    let generator = generator(folder(MODEL));
    let mut shared = engine(generator.model(), None);
    let mut ask = |messages: &[Message]| {
        let mut request = request(&generator, messages).unwrap();
        request.logprobs = Some(0);
        let (reused, fresh) = (run_one(&mut shared, &request), run_one(&mut engine(generator.model(), None), &request));
        let [actual, expected] = [&reused, &fresh]
            .map(|reply| Vec::from_iter(reply.iter().map(|output| output.logprobs.as_ref().unwrap().chosen)));
        assert_close(&actual, &expected);
        (request, reused[0].cached_tokens)
    };
    let (first, _) = ask(&[question("rgba.png")]);
    let (other, cached) = ask(&[question("rgb.png")]);
    assert!(other.prompt == first.prompt && cached <= first.images[0].positions().start, "{cached}");
    assert_eq!(ask(&[question("lossless.webp")]).1, first.prompt.len());
    let next = Message::user("And this?").with_image(image("grey.jpg"));
    assert!(ask(&[question("rgba.png"), Message::assistant("Hm."), next]).1 >= first.images[1].positions().end);
}

#[test]
fn the_tower_loads_with_the_first_image() {
    let (device, mut options) = (Device::current().new_stream(), in_f32());
    options.device = Some(device.clone());
    let model = Model::load(folder(MODEL), &options).unwrap();
    let before = device.memory().active;
    model.check_images().unwrap();
    assert_eq!(device.memory().active, before);
    model.place_images(&mut vec![IMAGE_TOKEN], IMAGE_TOKEN, &[image("small.jpg")]).unwrap();
    assert!(device.memory().active > before + 50_000, "{:?}", device.memory());
}

#[test]
fn no_tower_is_taken_from_files_that_changed_or_name_another_model() {
    let changed = copy(MODEL);
    let model = Model::load(&changed, &in_f32()).unwrap();
    model.check_images().unwrap();
    let (new, weights) = (changed.path().join("new"), changed.path().join("model.safetensors"));
    fs::copy(&weights, &new).unwrap();
    fs::File::options().write(true).open(&new).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    fs::rename(new, weights).unwrap();
    assert_fails(model.place_images(&mut vec![IMAGE_TOKEN], IMAGE_TOKEN, &[image("small.jpg")]), "has changed");

    let renamed = copy(GGUF);
    let tower = renamed.path().join("mmproj-BF16.gguf");
    let mut bytes = fs::read(&tower).unwrap();
    // The key is followed by the value's type and length.
    let name = bytes.windows(12).position(|key| key == b"general.name").unwrap() + 12 + 4 + 8;
    bytes[name] = b'#';
    fs::write(tower, bytes).unwrap();
    let model = Model::load(renamed.path().join("model-BF16.gguf"), &in_f32()).unwrap();
    assert_fails(model.check_images(), "names another model");
}

#[test]
fn a_damaged_or_oversized_image_is_refused() {
    let model = Model::load(folder(MODEL), &in_f32()).unwrap();
    let attempt = |bytes: &[u8]| pixel_values(&model, Image::from_bytes(bytes.to_vec())?);
    let read = |name: &str| fs::read(folder("images").join(name)).unwrap();
    for name in ["rgba.png", "rgb.jpg", "progressive.jpg", "lossy.webp", "lossless.webp", "animated.webp"] {
        let bytes = read(name);
        [20, bytes.len() / 2, bytes.len() - 20]
            .into_iter()
            .for_each(|end| assert_fails(attempt(&bytes[..end]), "damaged"));
    }
    let mut flipped = read("rgb.png");
    flipped[2000] ^= 1;
    assert_fails(attempt(&flipped), "damaged");
    assert_fails(attempt(b""), "not a PNG, JPEG or WebP");
    assert_fails(attempt(b"GIF89a"), "format GIF");
    assert_fails(Image::open("nowhere.png"), "nowhere.png");

    let jpeg = read("rgb.jpg");
    let frame = jpeg.windows(2).position(|marker| marker == b"\xff\xc0").unwrap();
    let sized = |height: u16, width: u16| {
        [&jpeg[..frame + 5], &height.to_be_bytes(), &width.to_be_bytes(), &jpeg[frame + 9..]].concat()
    };
    assert_fails(Image::from_bytes(sized(8192, 8193)), "8193 x 8192 pixels");
    assert_fails(attempt(&sized(2, 401)), "at most 200 times");
    let large = vec![Image::from_bytes(sized(8192, 8192)).unwrap(); 5];
    assert_fails(model.place_images(&mut vec![IMAGE_TOKEN; 5], IMAGE_TOKEN, &large), "pixels together");
    // Some cameras leave bytes between the segments, and phones put a video after the end.
    attempt(&[&jpeg[..frame], b"\0\0\x01", &jpeg[frame..], b"more"].concat()).unwrap().check().unwrap();
}

#[test]
fn an_orientation_in_xmp_or_in_a_png_text_is_applied() {
    let read = |name: &str| fs::read(folder("images").join(name)).unwrap();
    let (png, jpeg) = (read("rgb.png"), read("rgb.jpg"));
    // After the signature and the header. Only the chunks of the pixels have their checksums compared.
    let with_chunk = |name: &[u8], data: &[u8]| {
        [&png[..33], &(data.len() as u32).to_be_bytes(), name, data, &[0; 4], &png[33..]].concat()
    };
    let profile = b"\nexif\n  22\n4d4d002a000000080001011200030000\n000100060000\n";
    // By Python's zlib.compress.
    let compressed = b"\x78\x9c\xe3\x4a\xad\xc8\x4c\xe3\x52\x50\x30\x32\xe2\x32\x49\x31\x49\x31\x30\x30\
        \x4a\x34\x80\x00\x0b\x20\x36\x34\x30\x34\x34\x02\xd2\xc6\x20\x01\x2e\xb0\x80\x81\x81\x19\x98\x03\x00\x66\x74\x0b\x7d";
    let xmp = b"http://ns.adobe.com/xap/1.0/\0<rdf:Description tiff:Orientation=\"6\"/>";
    for (name, turned) in [
        ("rgb.png", with_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0<tiff:Orientation>8</tiff:Orientation>")),
        ("rgb.png", with_chunk(b"tEXt", &[b"Raw profile type exif\0", &profile[..]].concat())),
        ("rgb.png", with_chunk(b"zTXt", &[b"Raw profile type exif\0\0", &compressed[..]].concat())),
        ("rgb.jpg", [&jpeg[..2], b"\xff\xe1", &(xmp.len() as u16 + 2).to_be_bytes(), xmp, &jpeg[2..]].concat()),
    ] {
        let [a, b] = image(name).size();
        assert_ne!(a, b);
        assert_eq!(Image::from_bytes(turned).unwrap().size(), [b, a]);
    }
}

#[test]
fn a_webp_frame_cannot_exceed_its_canvas() {
    let mut animated = fs::read(folder("images").join("animated.webp")).unwrap();
    let lossy = fs::read(folder("images").join("lossy.webp")).unwrap();
    let mut frame = lossy[lossy.windows(4).position(|name| name == b"VP8 ").unwrap()..].to_vec();
    frame[14..18].copy_from_slice(&[9000u16.to_le_bytes(); 2].concat());
    let first = animated.windows(4).position(|name| name == b"ANMF").unwrap() + 24;
    animated[first..first + 18].copy_from_slice(&frame[..18]);
    assert_fails(Image::from_bytes(animated), "a frame is larger than the image");
}

#[test]
fn the_colour_key_of_a_16_bit_png_becomes_white() {
    // 4 x 4 pixels of 0x0009 in each channel, which is also the key; and the same of white in 8 bits.
    let keyed =
        b"\x89\x50\x4e\x47\x0d\x0a\x1a\x0a\x00\x00\x00\x0d\x49\x48\x44\x52\x00\x00\x00\x04\x00\x00\x00\x04\x10\x02\
        \x00\x00\x00\x76\x03\xd5\x6a\x00\x00\x00\x06\x74\x52\x4e\x53\x00\x09\x00\x09\x00\x09\x15\xbb\xe6\xcb\x00\
        \x00\x00\x0f\x49\x44\x41\x54\x78\x9c\x63\x60\xe0\xc4\x01\xa9\x27\x01\x00\x53\xec\x01\xb1\x4a\x07\xb1\x44\
        \x00\x00\x00\x00\x49\x45\x4e\x44\xae\x42\x60\x82";
    let white =
        b"\x89\x50\x4e\x47\x0d\x0a\x1a\x0a\x00\x00\x00\x0d\x49\x48\x44\x52\x00\x00\x00\x04\x00\x00\x00\x04\x08\x02\
        \x00\x00\x00\x26\x93\x09\x29\x00\x00\x00\x0f\x49\x44\x41\x54\x78\x9c\x63\xf8\x8f\x04\x18\x88\xe3\x00\x00\
        \xdb\x90\x2f\xd1\x6e\x45\xb0\xb2\x00\x00\x00\x00\x49\x45\x4e\x44\xae\x42\x60\x82";
    let model = Model::load(folder(MODEL), &in_f32()).unwrap();
    let values = |bytes: &[u8]| pixel_values(&model, Image::from_bytes(bytes.to_vec()).unwrap()).unwrap();
    assert_eq!(values(keyed).to_vec::<f32>().unwrap(), values(white).to_vec::<f32>().unwrap());
}

#[test]
fn what_cannot_take_an_image_says_why() {
    let shown = [Message::user("?").with_image(image("small.jpg"))];
    let refuses = |path: &Path, options: &LoadOptions, mention: &str| {
        assert_fails(request(&Generator::load(path, options).unwrap(), &shown), mention);
    };
    refuses(&folder("chat"), &in_f32(), "no vision tower");
    let mut options = in_f32();
    options.context = Some(16);
    refuses(&folder(MODEL), &options, "do not fit");

    let (text_only, mut options) = (TempDir::new().unwrap(), in_f32());
    options.images = false;
    refuses(&folder(MODEL), &options, "without images");
    convert(folder(MODEL), &text_only, &options, unwatched).unwrap();
    refuses(text_only.path(), &in_f32(), "holds the text model alone");

    let changed = copy(MODEL);
    fs::write(changed.path().join("chat_template.jinja"), "{{ messages[0].role }}").unwrap();
    refuses(changed.path(), &in_f32(), "the chat template must write one");
    let generator = generator(folder(MODEL));
    assert_fails(
        request(&generator, &[Message::user("<|image_pad|>").with_image(image("l.png"))]),
        "spells that token",
    );
    assert_fails(generator.chat_prompt(&shown, &ChatOptions::default()), "chat_prompt_with_images");
    let mut cut = request(&generator, &shown).unwrap();
    cut.prompt.truncate(cut.images[0].positions().end - 1);
    assert_fails(engine(generator.model(), None).add(cut), "within the prompt");
}
