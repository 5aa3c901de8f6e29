//! The transforms, nested in each other and over trees.

use std::collections::BTreeMap;

use ferrofuse::fast::{
    AttentionOptions, gated_delta_rule, normalized_gated_delta_rule_in_slots, scaled_dot_product_attention,
};
use ferrofuse::{
    Array, DType, Device, ErrorKind, checkpoint, compile, custom_vjp, eval, grad, jvp, s, stack, value_and_grad, vjp,
    vmap, vmap_axes,
};

use crate::support::{assert_close, floats, noisy, on_own_stream};

type Pair = (Array, Array);

#[track_caller]
fn assert_same(got: &Array, want: &Array) {
    assert_close(&floats(got), &floats(want), 2e-5);
    assert_eq!(got.shape(), want.shape());
}

/// Checks `vmap` against a loop, with all of the arrays mapped and with each alone.
#[track_caller]
fn assert_maps(f: impl Fn(&Vec<Array>) -> Array, batches: &[Array]) {
    for alone in (0..batches.len()).map(Some).chain([None]) {
        let axes: Vec<Option<i32>> = (0..batches.len()).map(|at| alone.is_none_or(|x| x == at).then_some(0)).collect();
        let pick = |mapped: &dyn Fn(&Array) -> Array| -> Vec<Array> {
            batches.iter().zip(&axes).map(|(x, axis)| if axis.is_some() { mapped(x) } else { x.slice(s![0]) }).collect()
        };
        let looped: Vec<Array> = (0..batches[0].dim(0)).map(|at| f(&pick(&|x| x.slice(s![at])))).collect();
        assert_same(&vmap_axes(&f, &axes, &[0])(&pick(&Array::clone)), &stack(&looped, 0));
    }
}

#[test]
fn derivatives_of_any_order_in_either_direction() {
    let (x, one) = (Array::scalar(0.7f32), Array::scalar(1.0f32));
    let f = |x: &Array| (x * 2.0).sin();
    let forward = |f: &dyn Fn(&Array) -> Array, x: &Array| jvp(f, x, &one).1;
    assert_same(&grad(grad(grad(f)))(&x), &Array::scalar(-8.0 * 1.4f32.cos()));
    let second = Array::scalar(-4.0 * 1.4f32.sin());
    assert_same(&forward(&grad(f), &x), &second);
    assert_same(&grad(|x: &Array| forward(&f, x))(&x), &second);
    assert_same(&forward(&|x| forward(&f, x), &x), &second);
}

#[test]
fn an_inner_gradient_does_not_confuse_its_argument_with_the_outer_one() {
    let outer = grad(|x: &Array| x * grad(|y: &Array| x * y * y)(x));
    assert_eq!(floats(&outer(&Array::scalar(3.0f32))), [54.0]);
}

#[test]
fn trees_in_and_out() {
    let input = BTreeMap::from([("a", vec![Array::scalar(2.0f32)]), ("b", vec![Array::scalar(5.0f32)])]);
    let f = |x: &BTreeMap<&str, Vec<Array>>| (&x["a"][0] * &x["b"][0], x["a"][0].square());
    let ((value, extra), gradient) = value_and_grad(f)(&input);
    assert_eq!([&value, &extra, &gradient["a"][0], &gradient["b"][0]].map(|x| floats(x)[0]), [10.0, 4.0, 5.0, 2.0]);
    let (_, pulled) = vjp(f, &input, &(Array::scalar(1.0f32), Array::scalar(10.0f32)));
    let (_, pushed) = jvp(f, &input, &input);
    assert_eq!([&pulled["a"][0], &pushed.0, &pushed.1].map(|x| floats(x)[0]), [45.0, 20.0, 8.0]);
}

#[test]
fn grad_vmap_checkpoint_and_compile_nest_in_every_order() {
    type Function<'a> = Box<dyn Fn(&Array) -> Array + 'a>;
    fn apply<'a>(transform: usize, f: Function<'a>) -> Function<'a> {
        match transform {
            0 => Box::new(grad(move |x: &Array| f(x).sum(..))),
            1 => Box::new(vmap(f)),
            2 => Box::new(checkpoint(f)),
            _ => {
                let compiled = compile(f);
                Box::new(move |x| compiled.call(x))
            }
        }
    }
    let (x, w) = (noisy(&[3, 4], 1), noisy(&[4, 5], 2));
    let want = (1.0 - x.matmul(&w).tanh().square()).matmul(&w.t());
    let orders = (0..256).map(|code: usize| [0, 2, 4, 6].map(|shift| code >> shift & 3));
    for order in orders.filter(|order| (0..4).all(|transform| order.contains(&transform))) {
        let f: Function = Box::new(|x| x.matmul(&w).tanh());
        assert_same(&order.into_iter().fold(f, |f, transform| apply(transform, f))(&x), &want);
    }
}

#[test]
fn vmap_takes_and_puts_any_axis_and_nests() {
    let (a, b) = (noisy(&[3], 1), noisy(&[4], 2));
    let inner = vmap_axes(|(a, b): &Pair| a * b, &[None, Some(0)], &[0]);
    assert_same(&vmap_axes(inner, &[Some(0), None], &[-1])(&(a.clone(), b.clone())), &(b.expand_dims(1) * &a));
    let x = noisy(&[2, 3, 4], 3);
    assert_same(&vmap_axes(|x: &Array| x.cumsum(0), &[Some(-2)], &[1])(&x), &x.cumsum(0));
    assert_same(&vmap(|_: &Array| b.clone())(&a), &b.broadcast_to(&[3, 4]));
    assert_eq!(vmap(|x: &Array| x.sum(0))(&Array::zeros(&[0, 2, 3], DType::F32)).shape(), [0, 3]);
    assert_eq!(floats(&vmap(|x: &Array| x.sum(0))(&Array::zeros(&[2, 0], DType::F32))), [0.0; 2]);
}

#[test]
fn vmap_refuses_what_it_cannot_do() {
    let (pair, add) = ((noisy(&[3], 1), noisy(&[4], 2)), |(a, b): &Pair| a + b);
    let kind = |array: Array| array.check().unwrap_err().kind();
    assert_eq!(kind(vmap(add)(&pair)), ErrorKind::Shape);
    assert_eq!(kind(vmap_axes(add, &[Some(1)], &[0])(&pair)), ErrorKind::Index);
    assert_eq!(kind(vmap_axes(add, &[None], &[0])(&pair)), ErrorKind::Transform);
    assert_eq!(kind(vmap_axes(add, &[None; 3], &[0])(&pair)), ErrorKind::Value);
    assert_eq!(kind(vmap(|x: &Array| Array::failed(x.item::<f32>().unwrap_err()))(&pair.0)), ErrorKind::Transform);
}

#[test]
fn vmap_of_products_gathers_and_their_gradients() {
    let choices = Array::from_slice(&[0, 2, 9, 1, 1, -1], &[2, 3]);
    assert_maps(|x| x[0].matmul(&x[1]), &[noisy(&[2, 3, 4], 1), noisy(&[2, 4, 5], 2)]);
    assert_maps(|x| x[0].take(&x[1], 1), &[noisy(&[2, 2, 3, 4], 1), choices.clone()]);
    for width in [2, 8] {
        let batches = [noisy(&[2, 3, 2, 4], 1), noisy(&[2, 3, 4, width], 2), choices.clone()];
        let chosen = |x: &Vec<Array>| x[0].gather_matmul(&x[1], &x[2]).square().sum(..);
        assert_maps(|x| grad(chosen)(x)[1].clone(), &batches);
        let one: Vec<Array> = batches.iter().map(|x| x.slice(s![0])).collect();
        let by_copy = grad(|x: &Vec<Array>| x[0].matmul(&x[1].take(&x[2], 0)).square().sum(..))(&one);
        grad(chosen)(&one).iter().zip(&by_copy).for_each(|(got, want)| assert_same(got, want));
    }
}

#[test]
fn vmap_of_attention_and_the_delta_rule() {
    let (q, k, v) = (noisy(&[2, 2, 2, 3, 8], 1), noisy(&[2, 2, 1, 4, 8], 2), noisy(&[2, 2, 1, 4, 8], 3));
    let attend = |x: &[Array], options: AttentionOptions| scaled_dot_product_attention(&x[0], &x[1], &x[2], &options);
    assert_maps(|x| attend(x, AttentionOptions::new().causal()), &[q.clone(), k.clone(), v.clone()]);
    let pages = Array::from_slice(&[1, 0, 0, 0, 1, 1, 0, 1], &[2, 2, 2]);
    assert_maps(|x| attend(x, AttentionOptions::new().page_table(&x[3])), &[q, k, v, pages]);

    let [q, k, v] = [1, 2, 3].map(|seed| noisy(&[2, 1, 3, 2, 4], seed));
    let [g, beta] = [4, 5].map(|seed| noisy(&[2, 1, 3, 2], seed).abs());
    let both = |x: &Vec<Array>| {
        let (out, state) = gated_delta_rule(&x[0], &x[1], &x[2], &x[3], &x[4], &x[5]);
        out.sum(1) + state.sum(2)
    };
    let tokens = [q, k, v, -g, beta];
    assert_maps(both, &[&tokens[..], &[noisy(&[2, 1, 2, 4, 4], 6)]].concat());
    let in_slots = |x: &Vec<Array>| {
        let (out, states) = normalized_gated_delta_rule_in_slots(&x[0], &x[1], &x[2], &x[3], &x[4], &x[5], &x[6]);
        out.sum(1) + states.sum(2)
    };
    for slots in [[[2], [0]], [[3], [1]], [[0], [-1]]] {
        assert_maps(in_slots, &[&tokens[..], &[noisy(&[2, 3, 2, 4, 4], 6), Array::from(slots)]].concat());
    }
}

#[test]
fn a_custom_rule_holds_under_every_transform() {
    // The rule is wrong on purpose, by a factor of 10 for `a`, so that the test sees where it is used.
    let product = custom_vjp(|(a, b): &Pair| a * b, |(a, b), g, _| (g * b * 10.0, g * a));
    let (a, b) = (Array::from([1.0f32, 2.0]), Array::scalar(3.0f32));
    let mapped = vmap_axes(&product, &[Some(0), None], &[0]);
    let (da, db) = grad(|input: &Pair| mapped(input).sum(..))(&(a.clone(), b.clone()));
    assert_eq!((floats(&da), floats(&db)), (vec![30.0, 30.0], vec![3.0]));

    let square = |x: &Array| product(&(x.clone(), x.clone()));
    assert_eq!(floats(&vmap(grad(square))(&a)), [11.0, 22.0]);
    assert_eq!(floats(&compile(grad(checkpoint(square))).call(&b)), [33.0]);
    assert_eq!(floats(&jvp(square, &b, &Array::scalar(1.0f32)).1), [33.0]);
    assert_eq!(floats(&grad(grad(square))(&b)), [11.0]);
}

#[test]
fn a_custom_rule_sees_its_result_and_leaves_captured_arrays_their_gradient() {
    let x = Array::scalar(0.5f32);
    let exp = custom_vjp(|x: &Array| x.exp(), |_, g, y| g * y);
    assert_same(&grad(grad(&exp))(&x), &x.exp());
    let scaled = |scale: &Array| custom_vjp(|x: &Array| x * scale, |_, g, _| g * 100.0)(&(scale * 2.0));
    assert_eq!(floats(&grad(scaled)(&x)), [201.0]);
    let misshapen = custom_vjp(|x: &Array| x.exp(), |_, g: &Array, _| g.expand_dims(0));
    assert_eq!(grad(misshapen)(&x).check().unwrap_err().op(), Some("custom_vjp"));
}

#[test]
fn a_checkpoint_passes_gradients_to_what_it_captures_and_nests() {
    let (x, w) = (noisy(&[3, 4], 1), noisy(&[4, 4], 2));
    let layer = |x: &Array, w: &Array| (x.matmul(w).tanh(), x.argmax(0), x.clone());
    let loss = |wrap: bool| {
        grad(move |(x, w): &Pair| {
            let inner = checkpoint(|x: &Array| layer(x, w));
            let outer = checkpoint(|x: &Array| inner(&inner(x).0));
            let (y, _, passed) = if wrap { outer(x) } else { layer(&layer(x, w).0, w) };
            (y * passed).sum(..)
        })
    };
    let (got, want) = (loss(true)(&(x.clone(), w.clone())), loss(false)(&(x, w)));
    assert_same(&got.0, &want.0);
    assert_same(&got.1, &want.1);
}

#[test]
fn checkpoints_save_memory() {
    on_own_stream(|device: &Device| {
        let weights: Vec<Pair> =
            (0..12).map(|seed| (noisy(&[128, 4], seed), noisy(&[4, 128], seed + 20) * 0.02)).collect();
        let x = noisy(&[512, 4], 99);
        eval(&weights).unwrap();
        let layer = |x: &Array, (up, down): &Pair| x + x.matmul(&up.t()).tanh().matmul(&down.t());
        let measure = |wrap: bool, compiled: bool| {
            let step =
                |x: Array, pair: &Pair| if wrap { checkpoint(|x: &Array| layer(x, pair))(&x) } else { layer(&x, pair) };
            let gradient = grad(|weights: &Vec<Pair>| weights.iter().fold(x.clone(), step).square().mean(..));
            let before = device.memory().active;
            device.reset_peak();
            let gradients = if compiled { compile(gradient).call(&weights) } else { gradient(&weights) };
            eval(&gradients).unwrap();
            (device.memory().peak - before, floats(&gradients[0].0))
        };
        for compiled in [false, true] {
            let ((plain, want), (wrapped, got)) = (measure(false, compiled), measure(true, compiled));
            assert!(wrapped * 3 < plain, "{wrapped} bytes with checkpoints and {plain} without");
            assert_close(&got, &want, 1e-5);
        }
    });
}
