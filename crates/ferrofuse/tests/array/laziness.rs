//! Long graphs, long loops and other threads.

use std::thread;

use ferrofuse::{Array, DType, compile, eval, s};

use crate::support::{evaluated, launches, on_own_stream};

fn on_small_stack(work: impl FnOnce() + Send + 'static) {
    thread::Builder::new().stack_size(2 << 20).spawn(work).unwrap().join().unwrap();
}

fn chain(length: usize) -> Array {
    (0..length).fold(Array::zeros(&[4], DType::I32), |x, _| x + 1)
}

#[test]
fn nothing_runs_before_a_value_is_asked_for() {
    on_own_stream(|stream| {
        let huge = Array::ones(&[1 << 20, 1 << 20], DType::F32).exp();
        assert_eq!((huge.shape(), stream.memory().peak, stream.counters().launches), (&[1 << 20, 1 << 20][..], 0, 0));
        for corner in [0, -1] {
            assert_eq!(huge.slice(s![corner, corner]).log().item::<f32>().map(f32::round).unwrap(), 1.0);
        }
    });
}

#[test]
fn a_long_chain_is_evaluated_and_dropped_without_recursion() {
    on_small_stack(|| {
        assert_eq!(chain(100_000).to_vec::<i32>().unwrap(), [100_000; 4]);
        drop(chain(100_000));
        let updates = (0..20_000).fold(chain(1), |x, step| x.slice_update(s![step % 4], step));
        assert_eq!(updates.to_vec::<i32>().unwrap(), [19_996, 19_997, 19_998, 19_999]);
    });
}

#[test]
fn a_long_graph_keeps_its_results_and_the_values_that_it_starts_from() {
    let first = Array::from([1, 2]);
    let (mut pair, mut expected, mut results, mut wanted) = ((first.clone(), first.clone()), (2, 2), vec![], vec![]);
    for step in 0..4000 {
        pair = (pair.1.clone(), (&pair.0 + &pair.1 + &first) % 1009);
        expected = (expected.1, (expected.0 + expected.1 + 2) % 1009);
        if step % 300 == 0 {
            results.push(pair.1.slice(s![1]));
            wanted.push(expected.1);
        }
    }
    eval(&results).unwrap();
    assert_eq!(results.iter().map(|result| result.item::<i32>().unwrap()).collect::<Vec<_>>(), wanted);
    assert_eq!((pair.1.to_vec::<i32>().unwrap()[1], first.to_vec::<i32>().unwrap()), (expected.1, vec![1, 2]));
}

#[test]
fn compiled_functions_that_each_capture_the_last_result_need_no_recursion() {
    on_small_stack(|| {
        let one = evaluated(chain(1));
        let captures = || (0..10_000).fold(chain(0), |last, _| compile(|x: &Array| x + &last).call(&one));
        drop(captures());
        assert_eq!(captures().to_vec::<i32>().unwrap(), [10_000; 4]);
    });
}

#[test]
fn any_threads_can_evaluate_one_graph_at_once() {
    for _ in 0..20 {
        let shared = evaluated(chain(3)) * 2;
        let results: Vec<Array> = (0..4).map(|thread| &shared + thread).collect();
        drop(shared);
        thread::scope(|scope| {
            for (index, result) in results.iter().enumerate().chain(results.iter().enumerate()) {
                scope.spawn(move || assert_eq!(result.to_vec::<i32>().unwrap(), [6 + index as i32; 4]));
            }
        });
    }
}

#[test]
fn a_long_loop_stays_bounded_although_its_state_is_never_asked_for() {
    on_own_stream(|stream| {
        let (mut cache, mut position) = (Array::zeros(&[16], DType::I32), Array::scalar(0));
        for step in 0..50_000 {
            cache = cache.put(0, &[&(&position % 16)], &position.reshape(&[1]));
            position += 1;
            // A graph that grew with the loop would need more and more kernels.
            assert!(launches(&cache.max(..)) <= 4, "at step {step}");
        }
        eval(&position).unwrap();
        assert_eq!(cache.max(..).item::<i32>().unwrap(), 49_999);
        assert!(stream.memory().peak + stream.memory().cached <= 16 << 10, "{:?}", stream.memory());
    });
}

#[test]
#[ignore = "needs 2 GiB of memory"]
fn the_last_of_more_than_two_to_the_31_elements_is_right() {
    let large = evaluated(Array::ones(&[(1usize << 31) + 5], DType::U8).slice_update(s![-1], 7));
    let large = evaluated(large + 1);
    assert_eq!(large.slice(s![-2..]).to_vec::<u8>().unwrap(), [2, 8]);
    assert_eq!(large.argmax(0).item::<i64>().unwrap(), (1 << 31) + 4);
}
