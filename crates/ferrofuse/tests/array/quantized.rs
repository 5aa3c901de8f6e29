//! Quantised weights: each format against the `gguf` package, MLX or PyTorch, and the products against dense ones.

use std::collections::BTreeMap;

use ferrofuse::{
    Array, Arrays, DType, Device, ErrorKind, Format, Quantized, Tree, compile, eval, fast, grad, io, jvp, s, vmap,
};

use crate::support::{added_peak, assert_close, evaluated, floats, launches, noisy, on_own_stream};

/// What `scripts/make_quant_fixtures.py` wrote.
struct Fixtures(BTreeMap<String, Array>);

impl Fixtures {
    fn load() -> Fixtures {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("quantized.safetensors");
        std::fs::write(&path, include_bytes!("../fixtures/quantized.safetensors")).unwrap();
        Fixtures(io::load_safetensors(path).unwrap())
    }

    fn part(&self, format: Format, name: &str) -> Array {
        self.0[&format!("{format}.{name}")].clone()
    }

    /// A packed `[2, 256]`.
    fn packed(&self, format: Format) -> Quantized {
        let part = |name| self.part(format, name);
        match format {
            Format::Affine { bits, group } => {
                Quantized::from_affine(part("words"), part("scales"), part("biases"), bits, group)
            }
            Format::Mxfp4Planar | Format::Mxfp8 | Format::Fp8 { .. } => {
                Quantized::from_scaled(part("words"), part("scales"), format)
            }
            _ => Quantized::from_blocks(part("words"), format),
        }
    }

    /// Packed rows `[rows.., depth]` of this many of the fixture's blocks in a scattered order, and their numbers.
    fn shuffled(&self, format: Format, rows: &[usize], blocks: usize) -> (Quantized, Array) {
        let (stored, count) = (512 / format.block_values(), rows.iter().product::<usize>());
        let order: Vec<u32> = (0..count * blocks).map(|at| ((at * at / 3 + at / 5) % stored) as u32).collect();
        let order = Array::from_slice(&order, &[order.len()]);
        let shuffle = |part: &Array| {
            let picked = part.reshape(&[stored, part.size() / stored]).take(&order, 0);
            evaluated(picked.reshape([rows, &[picked.size() / count]].concat()))
        };
        let numbers = shuffle(&self.part(format, "numbers"));
        if format != Format::NVFP4 {
            return (self.packed(format).map_arrays(shuffle), numbers);
        }
        let scales = evaluated(noisy(&[rows, &[1]].concat(), 18) * 50.0);
        (Quantized::from_scaled(shuffle(&self.part(format, "words")), scales.clone(), format), numbers * scales)
    }
}

/// Of the affine formats one for each number of bits, and all others.
fn some_formats() -> impl Iterator<Item = Format> {
    Format::all().filter(|format| !matches!(format, Format::Affine { bits, group } if 32 << (bits % 3) != *group))
}

fn weight(shape: &[usize], seed: u64) -> Quantized {
    let weight = noisy(shape, seed).quantize(4, 32);
    eval(&weight).unwrap();
    weight
}

#[test]
fn each_format_decodes_as_its_reference_does() {
    let fixtures = Fixtures::load();
    for format in Format::all() {
        let (packed, numbers) = (fixtures.packed(format), floats(&fixtures.part(format, "numbers")));
        assert_eq!(packed.shape(), [2, 256]);
        let decoded = floats(&packed.dequantize());
        // MLX contracts the product and the sum.
        assert_close(&decoded, &numbers, if format.is_affine() { 3e-7 } else { 0.0 });
        assert_eq!(
            floats(&packed.take(&Array::from([-1, 0]))),
            [&decoded[256..], &decoded[..256]].concat(),
            "{format}"
        );
    }
}

#[test]
fn quantize_gives_what_mlx_gives() {
    let fixtures = Fixtures::load();
    for format in Format::all() {
        let Format::Affine { bits, group } = format else { continue };
        let (ours, theirs) = (fixtures.0["weights"].quantize(bits, group), fixtures.packed(format));
        let (ours, theirs) = (ours.arrays(), theirs.arrays());
        assert_eq!(ours[0].to_vec::<u32>().unwrap(), theirs[0].to_vec::<u32>().unwrap(), "{format}");
        (1..3).for_each(|part| assert_close(&floats(ours[part]), &floats(theirs[part]), 1e-7));
    }
}

#[test]
fn products_in_each_format_equal_those_with_the_reference_numbers() {
    let fixtures = Fixtures::load();
    for format in some_formats() {
        let (packed, numbers) = (fixtures.packed(format), fixtures.part(format, "numbers"));
        for rows in [1, 40] {
            let x = noisy(&[rows, 256], 1);
            assert_close(&floats(&x.quantized_matmul(&packed)), &floats(&x.matmul(&numbers.t())), 2e-5);
        }
        let (x, choice) = (noisy(&[1, 256], 2), Array::from([1, 0, 7]));
        let chosen = x.gather_quantized_matmul(&packed.map_arrays(|part| part.expand_dims(1)), &choice);
        assert_close(&floats(&chosen), &floats(&x.matmul(&numbers.take(&choice, 0).t())), 2e-5);
    }
}

#[test]
fn products_of_any_row_count_and_odd_width_equal_those_with_the_reference_numbers() {
    let (fixtures, width, experts) = (Fixtures::load(), 37, 3);
    // Results are compared in units of the largest, since the fixtures' scales are of any size.
    let compare = |ours: Array, exact: Array, case: &str| {
        let error = floats(&((ours.astype(DType::F32) - &exact).abs().max(..) / exact.abs().max(..)))[0];
        assert!(error < if ours.dtype() == DType::F32 { 2e-5 } else { 3e-2 }, "{case}: {error}");
    };
    for format in some_formats() {
        let blocks = if format.block_values() < 128 { 9 } else { 3 };
        let (stack, numbers) = fixtures.shuffled(format, &[experts, width], blocks);
        let (first, depth) = (stack.map_arrays(|part| evaluated(part.slice(s![0]))), numbers.dim(-1));
        for (rows, dtype) in [(1, DType::F32), (1, DType::BF16), (3, DType::BF16), (19, DType::F32), (300, DType::BF16)]
        {
            let (x, case) =
                (evaluated(noisy(&[rows, depth], 19).astype(dtype)), format!("{rows} rows of {dtype} by {format}"));
            let exact = evaluated(x.astype(DType::F32).matmul(&numbers.swapaxes(1, 2)));
            compare(x.quantized_matmul(&first.astype(dtype)), exact.slice(s![0]), &case);

            let choice = evaluated((Array::arange(rows) + 2) % 3);
            let routed = x.expand_dims(1).gather_quantized_matmul(&stack.astype(dtype), &choice);
            let chosen = exact.gather([0, 1], &[&choice, &Array::arange(rows)]);
            compare(routed.reshape(&[rows, width]), chosen, &format!("{case}, routed"));
        }
    }
}

#[test]
fn the_ends_of_the_float_scales_and_codes_decode_as_specified() {
    let codes = Array::from([0x00u8, 0x01, 0x07, 0x08, 0x7e, 0xfe, 0x7f, 0xff]).tile(&[4]);
    let numbers = floats(&Quantized::from_scaled(codes, Array::from([1.0f32]), Format::Fp8 { group: 32 }).dequantize());
    assert_eq!(numbers[..6], [0.0, 1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 448.0, -448.0]);
    assert!(numbers[6].is_nan() && numbers[7].is_nan());
    // Each code is the 4-bit float 4.
    let fours = Array::full(&[3, 4], 0x6666_6666u32);
    let packed = Quantized::from_scaled(fours, Array::from([[2u8], [127], [252]]), Format::Mxfp4Planar);
    assert_eq!(floats(&packed.dequantize().slice(s![.., 0])), [2f32.powi(-123), 4.0, 2f32.powi(127)]);
}

#[test]
fn half_types_views_and_batches_multiply_as_dense_weights_do() {
    let packed = weight(&[50, 128], 3).map_arrays(|part| part.slice(s![1..;2]));
    for (dtype, shape) in [(DType::BF16, &[128][..]), (DType::F16, &[2, 1, 128]), (DType::BF16, &[3, 11, 128])] {
        let x = noisy(shape, 4).astype(dtype);
        let (ours, dense) = (x.quantized_matmul(&packed.astype(dtype)), x.matmul(&packed.dequantize().t()));
        assert_eq!((ours.shape(), ours.dtype()), (dense.shape(), dtype));
        assert_close(&floats(&ours), &floats(&dense), 3e-2);
    }
    assert_eq!(Array::zeros(&[0, 128], DType::F32).quantized_matmul(&packed).shape(), [0, 25]);

    let (experts, choice) = (weight(&[3, 10, 64], 5), Array::from([[2, -1], [0, 9]]));
    for rows in [1, 6] {
        let x = noisy(&[2, 1, rows, 64], 6);
        let dense = x.gather_matmul(&experts.dequantize().swapaxes(1, 2), &choice);
        assert_close(&floats(&x.gather_quantized_matmul(&experts, &choice)), &floats(&dense), 2e-5);
    }
}

#[test]
fn derivatives_and_maps_equal_those_of_the_dense_product() {
    let (packed, experts, choice) = (weight(&[12, 64], 7), weight(&[3, 12, 64], 8), Array::from([2, 0]));
    let (dense, dense_experts) = (packed.dequantize().t(), experts.dequantize().swapaxes(1, 2));
    let ours = |x: &Array| (x.quantized_matmul(&packed) * x.gather_quantized_matmul(&experts, &choice)).sum(..);
    let theirs = |x: &Array| (x.matmul(&dense) * x.gather_matmul(&dense_experts, &choice)).sum(..);
    let (x, many) = (noisy(&[2, 1, 64], 9), noisy(&[7, 2, 1, 64], 10));
    assert_close(&floats(&grad(ours)(&x)), &floats(&grad(theirs)(&x)), 1e-4);
    assert_close(&floats(&jvp(ours, &x, &x).1), &floats(&jvp(theirs, &x, &x).1), 1e-4);
    assert_close(&floats(&vmap(ours)(&many)), &floats(&vmap(theirs)(&many)), 1e-4);

    let x = noisy(&[2, 64], 11);
    let each = vmap(|weight: &Quantized| x.quantized_matmul(weight))(&experts);
    assert_close(&floats(&each), &floats(&x.matmul(&dense_experts)), 2e-5);
}

#[test]
fn decoding_is_one_kernel_and_a_product_of_one_row_stores_no_weights() {
    on_own_stream(|_| {
        let (fixtures, ids, x) = (Fixtures::load(), evaluated(Array::from([1u16, 0])), noisy(&[1, 256], 12));
        for format in some_formats() {
            let packed = fixtures.packed(format).map_arrays(|part| evaluated(part.tile(&[64, 1])));
            assert_eq!(launches(&packed.dequantize()), 1, "{format}");
            assert_eq!(launches(&packed.take(&ids)), 1, "{format}");
            let product = x.quantized_matmul(&packed);
            assert!(added_peak(|| assert_eq!(launches(&product), 1, "{format}")) < 128 * 256, "{format}");
        }
    });
}

#[test]
fn a_gated_layer_is_two_kernels_where_the_device_has_them() {
    let layer = |[gate, up, down]: &[Quantized; 3], x: &Array| {
        let normed = fast::rms_norm(x, None, 1e-6);
        x + (normed.quantized_matmul(gate).sigmoid() * normed.quantized_matmul(up)).quantized_matmul(down)
    };
    let inputs = || ([weight(&[96, 64], 13), weight(&[96, 64], 14), weight(&[64, 96], 15)], noisy(&[1, 64], 16));
    let reference = Device::named("interpreter").new_stream().scope(|| {
        let (weights, x) = inputs();
        let y = compile(|x: &Array| layer(&weights, x)).call(&x);
        assert_eq!(launches(&y), 2);
        floats(&y)
    });
    let (weights, x) = inputs();
    assert_close(&floats(&layer(&weights, &x)), &reference, 1e-4);
}

#[test]
fn a_replayed_product_reads_the_weights_that_the_kernel_before_it_wrote() {
    let x = evaluated(noisy(&[1, 1024], 1));
    let packed = |seed| noisy(&[512, 1024], seed).quantize(4, 64);
    let product = compile(|dense: &Array| x.quantized_matmul(&dense.quantize(4, 64)));
    let mut dense = evaluated(noisy(&[512, 1024], 0));
    for seed in 2..8 {
        // In place, so that the call finds the same memory and is replayed.
        dense = dense.slice_update(s![..], noisy(&[512, 1024], seed));
        let want = x.matmul(&packed(seed).dequantize().t());
        assert_close(&floats(&product.call(&dense)), &floats(&want), 1e-3);
    }
}

#[test]
fn parts_that_do_not_fit_are_errors() {
    let kind = |packed: Quantized| packed.dequantize().check().unwrap_err().kind();
    let zeros = |length: usize, dtype| Array::zeros(&[2, length], dtype);
    assert_eq!(kind(zeros(64, DType::F32).quantize(7, 32)), ErrorKind::Value);
    assert_eq!(kind(zeros(48, DType::F32).quantize(4, 32)), ErrorKind::Shape);
    assert_eq!(kind(zeros(64, DType::I32).quantize(4, 32)), ErrorKind::DType);
    assert_eq!(kind(Quantized::from_blocks(zeros(35, DType::U8), Format::Q8_0)), ErrorKind::Shape);
    assert_eq!(kind(Quantized::from_blocks(zeros(34, DType::I8), Format::Q8_0)), ErrorKind::DType);
    let [words, scales] = [zeros(8, DType::U32), zeros(1, DType::F16)];
    assert_eq!(kind(Quantized::from_affine(words, scales.clone(), scales, 4, 32)), ErrorKind::Shape);
    assert_eq!(kind(Quantized::from_blocks(zeros(32, DType::U8), Format::Fp8 { group: 32 })), ErrorKind::Value);
    assert_eq!(
        kind(Quantized::from_scaled(zeros(8, DType::U32), zeros(1, DType::F32), Format::Mxfp8)),
        ErrorKind::DType
    );
    assert_eq!(
        kind(Quantized::from_scaled(zeros(72, DType::U8), zeros(2, DType::F32), Format::NVFP4)),
        ErrorKind::Shape
    );
    let error = zeros(32, DType::F32).quantized_matmul(&weight(&[4, 64], 17)).check().unwrap_err();
    assert_eq!((error.kind(), error.op()), (ErrorKind::Shape, Some("quantized_matmul")));
}
