//! Arrays in the host's memory: ops give what they give on any other, and take little of the device's.

use std::sync::Arc;

use ferrofuse::{Array, DType, Device, Tree, compile, compile_stateful, eval, grad, s};

use crate::support::{added_peak, assert_close, evaluated, floats, noisy};

/// Runs `test` on a new stream of the current device, or of the interpreter if that one cannot offload.
fn with_offloading(test: impl FnOnce(&Device)) {
    let stream = if Device::current().can_offload() { Device::current() } else { Device::interpreter() }.new_stream();
    stream.scope(|| test(&stream));
}

#[test]
fn offloaded_arrays_take_none_of_the_devices_memory_and_are_never_overwritten() {
    with_offloading(|device| {
        let bytes: Vec<u8> = (0..=255).collect();
        let stored = Array::from_host(Arc::new(bytes.clone()), &[256], DType::U8).offload();
        assert_eq!(added_peak(|| eval(&stored).unwrap()), 0);
        let computed = evaluated(Array::arange(128).reshape(&[2, 64]).t().offload());
        assert_eq!((device.memory().active, device.memory().offloaded), (0, 256 + 512));
        assert_eq!(stored.slice(s![3..]).to_vec::<u8>().unwrap(), bytes[3..]);
        assert_eq!(computed.slice(s![1]).to_vec::<i32>().unwrap(), [1, 65]);

        let (step, mut state) = (compile_stateful(|x: &mut Array, (): &()| *x = &*x + 1), computed);
        (0..3).for_each(|_| step.call(&mut state, &()));
        let sum = evaluated(stored + 1);
        assert_eq!((state.to_vec::<i32>().unwrap()[1], sum.to_vec::<u8>().unwrap()[1]), (67, 2));
        assert!(!state.is_offloaded() && !sum.is_offloaded());
        assert_eq!(device.memory().offloaded, 0);
    });
    assert!(!Device::cpu().scope(|| Array::arange(2).offload()).is_offloaded());
}

#[test]
fn gathers_and_few_chosen_experts_are_read_in_place() {
    with_offloading(|_| {
        let (experts, x) = (noisy(&[16, 32, 256], 1).quantize(4, 32), noisy(&[1, 256], 2));
        let (table, offloaded) = (noisy(&[512, 64], 3), experts.map_arrays(Array::offload));
        let on_host = evaluated(table.offload());
        eval(&(&experts, &offloaded)).unwrap();
        for (count, fetches) in [(2, false), (16, false), (17, true)] {
            let choices = Array::arange(count) * 5 % 16;
            let product = x.gather_quantized_matmul(&offloaded, &choices);
            assert_eq!(added_peak(|| eval(&product).unwrap()) >= 64 << 10, fetches, "{count} rows");
            assert_eq!(floats(&product), floats(&x.gather_quantized_matmul(&experts, &choices)));
        }
        let (ids, rows) = (Array::from([500, 3]), on_host.take(&Array::from([500, 3]), 0).exp());
        assert!(added_peak(|| eval(&rows).unwrap()) < 4096);
        assert_eq!(floats(&rows), floats(&table.take(&ids, 0).exp()));
    });
}

#[test]
fn prefetched_weights_share_one_buffer_also_when_replayed_and_differentiated() {
    with_offloading(|_| {
        let weights: Vec<Array> = (0..6).map(|seed| evaluated(noisy(&[96, 96], seed) / 8.0)).collect();
        let offloaded = weights.map_arrays(Array::offload);
        let network = |weights: &[Array], x: &Array| {
            // The last weight comes twice in a row, and the first again much later.
            [0, 1, 2, 3, 4, 5, 5, 0].iter().fold(x.clone(), |x, &layer| x.matmul(&weights[layer].t()).tanh())
        };
        let compiled = compile(|x: &Array| network(&offloaded, x));
        let planned = compiled.memory(&noisy(&[3, 96], 0)).unwrap();
        assert!((1..2).contains(&(planned / weights[0].nbytes())), "{planned} bytes");
        for seed in 10..15 {
            let x = noisy(&[3, 96], seed);
            assert_close(&floats(&compiled.call(&x)), &floats(&network(&weights, &x)), 2e-5);
        }
        let gradient = |weights: &[Array]| grad(|x: &Array| network(weights, x).sum(..))(&noisy(&[3, 96], 9));
        assert_close(&floats(&gradient(&offloaded)), &floats(&gradient(&weights)), 2e-5);
    });
}

#[test]
fn cached_memory_counts_against_the_limit() {
    with_offloading(|device| {
        device.set_memory_limit(3 << 20);
        drop(evaluated(Array::ones(&[2 << 20], DType::U8)));
        let _held = evaluated(Array::ones(&[3 << 19], DType::U8));
        assert_eq!((device.memory().active, device.memory().cached), (3 << 19, 0));
    });
}
