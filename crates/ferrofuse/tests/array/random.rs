//! Random numbers: the generator against its published vectors, and each distribution against its definition.

use ferrofuse::{Array, DType, Device, ErrorKind, random, s, stack};

use crate::support::{floats, launches, on_own_stream};

const DRAWS: usize = 20_000;

fn words(array: &Array) -> Vec<u32> {
    array.to_vec().unwrap()
}

fn float_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|&dtype| dtype.is_float() && Device::current().supports(dtype))
}

/// Asserts that the sample passes the Kolmogorov-Smirnov test at 0.1 %, given the distribution function at each draw.
#[track_caller]
fn assert_distributed(mut probabilities: Vec<f32>, dtype: DType) {
    probabilities.sort_by(f32::total_cmp);
    let count = probabilities.len() as f32;
    let gaps = probabilities.iter().enumerate().map(|(rank, probability)| (probability - rank as f32 / count).abs());
    let rounding = if dtype.is_half() { 1.0 / 256.0 } else { 0.0 };
    let widest = gaps.fold(0.0, f32::max);
    assert!(widest < 1.95 / count.sqrt() + rounding, "{dtype} is off by {widest}");
}

/// Asserts that each of the integers from 0 on is drawn within four standard deviations of its expected count.
#[track_caller]
fn assert_frequencies(draws: &Array, probabilities: &[f32]) {
    let draws = floats(draws);
    assert!(draws.iter().all(|draw| (0.0..probabilities.len() as f32).contains(draw)));
    for (value, probability) in probabilities.iter().enumerate() {
        let seen = draws.iter().filter(|&&draw| draw == value as f32).count() as f32;
        let expected = probability * draws.len() as f32;
        assert!((seen - expected).abs() <= 4.0 * expected.sqrt(), "{value} came {seen} times, not {expected}");
    }
}

/// The known-answer vectors of Random123 for Threefry-2x32 with 20 rounds.
#[test]
fn the_generator_is_threefry() {
    let vectors: [(u64, u64, [u32; 2]); 3] = [
        (0, 0, [0x6b20_0159, 0x99ba_4efe]),
        (u64::MAX, u64::MAX, [0x1cb9_96fc, 0xbb00_2be7]),
        (0x1319_8a2e_0370_7344, 0x243f_6a88_85a3_08d3, [0xc492_3a9c, 0x483d_f7a0]),
    ];
    for (seed, counter, block) in vectors {
        assert_eq!(words(&random::fold_in(&random::key(seed), counter)), block);
    }
    assert_eq!(words(&random::fold_in(&random::key(u64::MAX), Array::scalar(-1i8))), vectors[1].2);
}

#[test]
fn keys_bits_and_uniforms_follow_from_the_blocks() {
    let key = random::key(0x1234_5678_9abc);
    let blocks: Vec<u32> = (0..6).flat_map(|counter| words(&random::fold_in(&key, counter))).collect();
    assert_eq!(words(&random::split_many(&key, 6)), blocks);
    assert_eq!(words(&stack(&random::split::<6>(&key), 0)), blocks);
    assert_eq!(words(&random::fold_in(&key, Array::arange(6))), blocks);
    let bits: Vec<u32> = blocks.chunks(2).map(|block| block[0] ^ block[1]).collect();
    assert_eq!(words(&random::bits(&key, &[2, 3])), bits);
    let uniforms: Vec<f32> = bits.iter().map(|bits| f32::from_bits(bits >> 9 | 1f32.to_bits()) - 1.0).collect();
    assert_eq!(floats(&random::uniform(&key, &[6], DType::F32)), uniforms);

    let scale = |block: &[u32]| (((u128::from(block[0]) << 32 | u128::from(block[1])) * 4_000_000_001) >> 64) as i64;
    let integers: Vec<i32> = blocks.chunks(2).map(|block| (scale(block) - 2_000_000_000) as i32).collect();
    assert_eq!(random::randint(&key, &[6], -2_000_000_000..2_000_000_001).to_vec::<i32>().unwrap(), integers);
}

#[test]
fn each_key_of_a_batch_gives_what_it_gives_alone() {
    let samplers: [fn(&Array) -> Array; 9] = [
        |key| random::split_many(key, 3),
        |key| random::fold_in(key, 5),
        |key| random::uniform(key, &[2, 3], DType::F32),
        |key| random::normal(key, &[], DType::F32),
        |key| random::gumbel(key, &[3], DType::F32),
        |key| random::randint(key, &[3], 0..1000),
        |key| random::bernoulli(key, &[9], 0.5),
        |key| random::permutation(key, 7),
        |key| {
            random::categorical(key, &Array::zeros([&vec![1; key.ndim() - 1][..], &[4, 50]].concat(), DType::F32), -1)
        },
    ];
    let keys = random::split_many(&random::key(3), 3).copy();
    words(&keys);
    for sample in samplers {
        let alone: Vec<Array> = (0..3).map(|index| sample(&keys.slice(s![index]))).collect();
        assert_eq!(sample(&keys).shape(), stack(&alone, 0).shape());
        assert_eq!(floats(&sample(&keys)), alone.iter().flat_map(floats).collect::<Vec<_>>());
    }
}

#[test]
fn floats_have_their_distributions() {
    let key = random::key(1);
    for dtype in float_types() {
        let uniform = floats(&random::uniform(&key, &[DRAWS], dtype));
        assert!(uniform.iter().all(|value| (0.0..1.0).contains(value)));
        assert_distributed(uniform, dtype);
        let normal = random::normal(&key, &[DRAWS], dtype).astype(DType::F32);
        assert_distributed(floats(&(0.5 + (normal / 2f32.sqrt()).erf() / 2)), dtype);
        let gumbel = floats(&random::gumbel(&key, &[DRAWS], dtype));
        assert_distributed(gumbel.iter().map(|value| (-(-value).exp()).exp()).collect(), dtype);
    }
}

#[test]
fn choices_have_their_probabilities() {
    let key = random::key(2);
    assert_frequencies(&(random::randint(&key, &[DRAWS], -2i8..3) + 2), &[0.2; 5]);
    assert_frequencies(&random::randint(&key, &[DRAWS], 0..3u32 << 30).floor_divide(1 << 30), &[1.0 / 3.0; 3]);
    if Device::current().supports(DType::U64) {
        assert_frequencies(&(random::randint(&key, &[DRAWS], 0..3u64 << 62) >> 62), &[1.0 / 3.0; 3]);
    }
    let coins = random::bernoulli(&key, &[DRAWS, 3], Array::from([0.0f32, 0.3, 1.0]));
    for (column, heads) in [0.0, 0.3, 1.0].into_iter().enumerate() {
        assert_frequencies(&coins.slice(s![.., column]), &[1.0 - heads, heads]);
    }
    let probabilities = [0.1, 0.0, 0.6, 0.3];
    let logits = Array::from(probabilities).log().expand_dims(1).broadcast_to(&[4, DRAWS]);
    assert_frequencies(&random::categorical(&key, &logits, 0), &probabilities);
    let orders = random::permutation(&random::split_many(&key, DRAWS), 3);
    let sixth = 1.0 / 6.0;
    let first_two = orders.slice(s![.., 0]) * 3 + orders.slice(s![.., 1]);
    assert_frequencies(&first_two, &[0.0, sixth, sixth, sixth, 0.0, sixth, sixth, sixth, 0.0]);
}

#[test]
fn the_counter_goes_past_32_bits() {
    let key = random::key(5);
    let last = random::bits(&key, &[3, 1usize << 31]).slice(s![-1, -1]).item::<u32>();
    if Device::current().supports(DType::I64) {
        let block = words(&random::fold_in(&key, (3u64 << 31) - 1));
        assert_eq!(last.unwrap(), block[0] ^ block[1]);
    } else {
        assert_eq!(last.unwrap_err().kind(), ErrorKind::DType);
    }
}

#[test]
fn dropout_is_one_kernel() {
    on_own_stream(|_| {
        let x = Array::from_slice(&[1.0f32; 8192], &[8192]);
        assert_eq!(launches(&(&x * random::bernoulli(&random::key(0), x.shape(), 0.9) / 0.9)), 1);
    });
}

#[test]
fn bad_arguments_are_errors() {
    let (key, logits) = (random::key(0), Array::zeros(&[3], DType::F32));
    let cases = [
        (random::bits(&logits, &[1]), ErrorKind::DType),
        (random::bits(&Array::scalar(1u32), &[1]), ErrorKind::Shape),
        (random::bits(&key, &[usize::MAX, 3]), ErrorKind::Size),
        (random::normal(&key, &[1], DType::I32), ErrorKind::DType),
        (random::fold_in(&key, 0.5), ErrorKind::DType),
        (random::randint(&key, &[1], 3..3), ErrorKind::Value),
        (random::bernoulli(&key, &[2], &logits), ErrorKind::Shape),
        (random::categorical(&random::split_many(&key, 3), &logits, 0), ErrorKind::Shape),
    ];
    for (array, kind) in cases {
        let error = array.check().unwrap_err();
        assert_eq!((error.kind(), error.location().unwrap().file()), (kind, file!()), "{error}");
    }
}
