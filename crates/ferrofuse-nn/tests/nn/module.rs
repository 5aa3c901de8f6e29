//! What the derives make of structs and enums.

use ferrofuse::{Array, Arrays, DType, Tree, compile};
use ferrofuse_nn::{Linear, Module};

#[derive(Module)]
struct Network<M> {
    #[module(name = "model.layers")]
    layers: Vec<Layer>,
    #[module(flatten)]
    tail: Option<Box<M>>,
    #[module(skip)]
    buffer: Array,
}

#[derive(Module)]
enum Layer {
    Identity,
    Plain(Linear),
    Pair(Array, Array),
    Named { r#in: Array },
}

#[derive(Clone, Tree)]
struct Scaled {
    x: Array,
    #[tree(setting)]
    factor: f32,
}

fn one() -> Array {
    Array::ones(&[1], DType::F32)
}

fn network() -> Network<Linear> {
    let linear = |bias| Linear::zeros(1, 1, bias, DType::F32);
    let layers =
        vec![Layer::Identity, Layer::Plain(linear(true)), Layer::Pair(one(), one()), Layer::Named { r#in: one() }];
    Network { layers, tail: Some(Box::new(linear(false))), buffer: one() }
}

fn names<T>(found: Vec<(String, T)>) -> Vec<String> {
    found.into_iter().map(|(name, _)| name).collect()
}

#[test]
fn parameters_are_named_by_their_paths() {
    let network = network();
    let in_layers = ["1.weight", "1.bias", "2.0", "2.1", "3.in"].map(|name| format!("model.layers.{name}"));
    assert_eq!(names(network.parameters()), [&in_layers[..], &["weight".to_owned()]].concat());
    assert_eq!(network.arrays().len(), 6);
    assert_eq!(names(network.find::<Linear>()), ["model.layers.1", ""]);
}

#[test]
fn an_update_goes_in_order_and_stops_at_an_error() {
    let mut network = network();
    let outcome = network.try_update(|name, parameter: &mut Array| {
        if name.ends_with("2.1") {
            return Err(name.to_owned());
        }
        *parameter = &*parameter + 5.0;
        Ok(())
    });
    assert_eq!(outcome, Err("model.layers.2.1".to_owned()));
    let values: Vec<f32> = network.arrays().iter().map(|array| array.item().unwrap()).collect();
    assert_eq!(values, [5.0, 5.0, 6.0, 1.0, 1.0, 0.0]);
    assert_eq!(network.buffer.item::<f32>().unwrap(), 1.0);
}

#[test]
fn a_compiled_function_notices_another_setting() {
    let scale = compile(|input: &Scaled| &input.x * input.factor);
    for factor in [2.0, 3.0, 2.0] {
        assert_eq!(scale.call(&Scaled { x: one(), factor }).item::<f32>().unwrap(), factor);
    }
}
