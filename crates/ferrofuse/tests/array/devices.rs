//! Choosing devices, moving between them and their streams, and running out of memory.

use std::thread;

use ferrofuse::{Array, DType, Device, ErrorKind, async_eval, eval, s};

use crate::support::{evaluated, floats, noisy, on_own_stream};

#[test]
fn a_scope_holds_for_its_thread_and_ends_with_it() {
    let (default, interpreter) = (Device::current(), Device::interpreter());
    interpreter.scope(|| {
        assert_eq!(Array::scalar(1).device(), &interpreter);
        assert_eq!(Device::cpu().scope(Device::current), Device::cpu());
        assert_eq!(thread::spawn(Device::current).join().unwrap(), default);
    });
    assert_eq!(Device::current(), default);
}

#[test]
fn a_missing_device_is_an_error_that_its_arrays_carry() {
    for (device, name) in [(Device::cuda(99), "cuda:99"), (Device::wgpu(99), "wgpu:99"), (Device::named("tpu"), "tpu")]
    {
        let made = device.scope(|| [Array::ones(&[2], DType::F32), Array::from_slice(&[1], &[1])]);
        for array in made.into_iter().chain([Array::scalar(1).to(&device)]) {
            let error = eval(&array.exp()).unwrap_err();
            assert!(error.kind() == ErrorKind::Device && error.message().contains(name), "{error}");
        }
    }
}

#[test]
fn arrays_move_between_devices_only_when_told_to() {
    let (here, there) = (Device::current(), Device::interpreter());
    let x = Array::arange(6).reshape(&[2, 3]);
    let moved = x.t().to(&there) * 2;
    assert_eq!(moved.device(), &there);
    assert_eq!((moved.to(&here) + x.t()).to_vec::<i32>().unwrap(), [0, 9, 3, 12, 6, 15]);
    eval(&[x.sum(..), moved.sum(..)]).unwrap();
    if here != there {
        assert_eq!((x + moved.t()).check().unwrap_err().kind(), ErrorKind::Device);
    }
}

#[test]
fn streams_wait_for_each_other() {
    let (first, second) = (Device::current().new_stream(), Device::current().new_stream());
    let mut x = first.scope(|| Array::zeros(&[1 << 20], DType::F32));
    let mut sums = Vec::new();
    for step in 0..20 {
        let (writer, reader) = if step % 2 == 0 { (&first, &second) } else { (&second, &first) };
        x = writer.scope(|| x + 1);
        sums.push(reader.scope(|| x.min(..)));
        async_eval(&(&x, &sums)).unwrap();
    }
    assert!(sums.iter().flat_map(floats).eq((1..=20).map(|count| count as f32)));
}

#[test]
fn memory_is_counted_cached_and_limited() {
    on_own_stream(|stream| {
        let counts = || (stream.memory().active, stream.memory().cached, stream.memory().peak);
        let megabyte = || evaluated(Array::ones(&[1 << 18], DType::F32));
        let held = megabyte();
        drop(megabyte());
        assert_eq!(counts(), (1 << 20, 1 << 20, 2 << 20));
        stream.reset_peak();
        stream.set_cache_limit(0);
        drop(held);
        assert_eq!(counts(), (0, 0, 1 << 20));
    });
}

#[test]
fn running_out_of_memory_loses_nothing() {
    on_own_stream(|stream| {
        let impossible = Array::ones(&[1usize << 46], DType::F32);
        assert!(matches!(eval(&impossible).unwrap_err().kind(), ErrorKind::OutOfMemory | ErrorKind::Device));

        let doubled = noisy(&[1024], 1) * 2;
        let large = doubled.broadcast_to(&[1024, 1024]).cumsum(0);
        stream.set_memory_limit(1 << 20);
        assert_eq!(eval(&[&doubled, &large]).unwrap_err().kind(), ErrorKind::OutOfMemory);
        stream.set_memory_limit(usize::MAX);
        assert_eq!(floats(&large.slice(s![0])), floats(&(noisy(&[1024], 1) * 2)));
    });
}
