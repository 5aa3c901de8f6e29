//! Buffer donation: buffers that nobody else holds are overwritten in place, which never changes a result.

use ferrofuse::{Array, DType, async_eval, concatenate, eval, s, r#where};

use crate::support::{added_peak, evaluated, floats, noisy, on_own_stream};

const ROWS: usize = 64;
const WIDTH: usize = 65_536;
const WHOLE: usize = ROWS * WIDTH * 4;
const HALF: usize = WHOLE / 2;

fn zeros() -> Array {
    Array::zeros(&[ROWS, WIDTH], DType::F32)
}

fn with_row(cache: Array, row: usize) -> Array {
    cache.slice_update(s![row..row + 1, ..], Array::full(&[1, WIDTH], row as f32))
}

#[track_caller]
fn assert_rows_count_up(cache: &Array) {
    let want: Vec<f32> = (0..ROWS).map(|row| row as f32).collect();
    assert_eq!((floats(&cache.min(1)), floats(&cache.max(1))), (want.clone(), want));
}

#[test]
fn updates_that_are_each_evaluated_run_in_place() {
    on_own_stream(|_| {
        let mut cache = evaluated(zeros());
        let added = added_peak(|| {
            for row in 0..ROWS {
                cache = with_row(std::mem::replace(&mut cache, zeros()), row);
                eval(&cache).unwrap();
            }
        });
        assert!(added < HALF, "{added} bytes were added");
        assert_rows_count_up(&cache);
    });
}

#[test]
fn updates_run_in_place_while_earlier_ones_are_in_flight() {
    let probes: [fn(&Array, usize) -> Array; 2] =
        [|cache, row| cache.slice(s![row, ..8]).max(..), |cache, row| cache.slice(s![row, 0])];
    for probe in probes {
        on_own_stream(|_| {
            let (mut cache, mut earlier) = (evaluated(zeros()), None);
            let added = added_peak(|| {
                for row in 0..ROWS {
                    cache = cache.slice_update(s![row], row);
                    let small = probe(&cache, row);
                    async_eval(&[&cache, &small]).unwrap();
                    if let Some(earlier) = earlier.replace(small) {
                        assert_eq!(earlier.item::<f32>().unwrap(), (row - 1) as f32);
                    }
                }
            });
            assert!(added < HALF, "{added} bytes were added");
            assert_rows_count_up(&cache);
        });
    }
}

#[test]
fn chained_updates_of_zeros_hold_one_array() {
    on_own_stream(|_| {
        let cache = (0..ROWS).fold(zeros(), with_row);
        assert_eq!(added_peak(|| eval(&cache).unwrap()), WHOLE);
        assert_rows_count_up(&cache);
    });
}

#[test]
fn growing_a_cache_holds_one_new_array() {
    on_own_stream(|_| {
        let rows = |range: std::ops::Range<usize>| {
            let numbers = Array::arange(ROWS).slice(s![range.clone()]).astype(DType::F32);
            evaluated(numbers.expand_dims(1).broadcast_to(&[range.len(), WIDTH]).copy())
        };
        let (old, new) = (rows(0..48), rows(48..ROWS));
        let by_updates = zeros().slice_update(s![..48], &old).slice_update(s![48..], &new);
        for grown in [by_updates, concatenate(&[&old, &new], 0)] {
            assert_eq!(added_peak(|| eval(&grown).unwrap()), WHOLE);
            assert_rows_count_up(&grown);
        }
    });
}

#[test]
fn ops_overwrite_a_dropped_input_and_give_the_same_bits() {
    let ops: [fn(&Array) -> Array; 5] =
        [Array::exp, |a| a * 3 + 1, |a| r#where(&a.greater(0), a, 0.5), |a| a.softmax(-1), |a| a * a];
    on_own_stream(|_| {
        let held = noisy(&[ROWS, WIDTH], 1);
        for (index, op) in ops.into_iter().enumerate() {
            let result = op(&evaluated(held.copy()));
            let added = added_peak(|| eval(&result).unwrap());
            assert!(added < HALF, "op {index} added {added} bytes");
            assert!(result.to_bytes().unwrap() == op(&held).to_bytes().unwrap(), "op {index} changed bits");
        }
        let squares: Vec<f32> = floats(&held).iter().map(|x| x * x).collect();
        assert!(floats(&ops[4](&evaluated(held.copy()))) == squares);
    });
}

#[test]
fn a_transposed_update_is_read_without_a_copy() {
    on_own_stream(|_| {
        let update = evaluated(Array::arange(ROWS).astype(DType::F32).broadcast_to(&[WIDTH, ROWS]).copy());
        let cache = evaluated(zeros()).slice_update(s![..], update.t());
        assert_eq!(added_peak(|| eval(&cache).unwrap()), 0);
        assert_rows_count_up(&cache);
    });
}

#[test]
fn views_copy_nothing() {
    on_own_stream(|_| {
        let base = evaluated(zeros());
        let views = [base.t(), base.slice(s![..;-1, 3..;2]), base.reshape(&[-1]), base.broadcast_to(&[9, ROWS, WIDTH])];
        assert_eq!(added_peak(|| eval(&views).unwrap()), 0);
    });
}

#[test]
fn whatever_is_held_keeps_its_values() {
    let base = || Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[4]);
    let update = |x: Array| x.slice_update(s![..2], 9);
    let holders: [fn(&Array) -> Array; 4] =
        [Array::clone, |x| x.slice(s![..]), |x| evaluated(x.reshape(&[2, 2])), |x| x * 1];
    for hold in holders {
        let x = base();
        let held = hold(&x);
        assert_eq!(floats(&update(x)), [9.0, 9.0, 3.0, 4.0]);
        assert_eq!(floats(&held), [1.0, 2.0, 3.0, 4.0]);
    }
    for sum_first in [true, false] {
        let x = base();
        let (sum, updated) = (x.sum(..), update(x));
        eval(&if sum_first { [&sum, &updated] } else { [&updated, &sum] }).unwrap();
        assert_eq!((floats(&sum), floats(&updated)), (vec![10.0], vec![9.0, 9.0, 3.0, 4.0]));
    }
}

#[test]
fn a_held_intermediate_outlives_the_kernel_that_absorbed_it() {
    let doubled = Array::from_slice(&[1.0f32, 2.0], &[2]) * 2;
    assert_eq!(floats(&(&doubled + 1)), [3.0, 5.0]);
    assert_eq!(floats(&doubled), [2.0, 4.0]);
}

#[test]
fn ops_that_read_other_elements_do_not_run_in_place() {
    let row = Array::from_slice(&[1, 2, 3], &[3]);
    let shifted = evaluated(row.copy().broadcast_to(&[2, 3])) + 2;
    assert_eq!(shifted.to_vec::<i32>().unwrap(), [3, 4, 5, 3, 4, 5]);

    let size = 150;
    let pattern = |i: usize, j: usize| (i * 7 + j * 3).is_multiple_of(4) || j < 9;
    let cells =
        |f: &dyn Fn(usize, usize) -> bool| (0..size * size).map(|at| f(at / size, at % size)).collect::<Vec<_>>();
    let mask = Array::from_slice(&cells(&pattern), &[size, size]);
    let symmetric = mask.t() & mask;
    assert!(symmetric.to_vec::<bool>().unwrap() == cells(&|i, j| pattern(i, j) && pattern(j, i)));

    let x = evaluated(Array::arange(100_000));
    let moved = x.slice_update(s![1..], x.slice(s![..-1]));
    drop(x);
    assert!(moved.to_vec::<i32>().unwrap().into_iter().eq([0].into_iter().chain(0..99_999)));
}

#[test]
fn an_array_that_grows_in_a_loop_takes_a_few_times_its_last_size() {
    const COUNT: usize = 300;
    const ROW: usize = 4096;
    type Grow = fn(&Array, &Array) -> Array;
    let ways: [(Grow, bool); 4] = [
        (|out, row| concatenate(&[out, row], 0), false),
        (|out, row| concatenate(&[row, out], 0), true),
        (|out, row| out.pad(&[(0, 1), (0, 0)]).slice_update(s![-1..], row), false),
        (
            |out, row| {
                let larger = Array::ones(&[out.dim(0) + 1, ROW], DType::F32);
                larger.slice_update(s![..-1], out).slice_update(s![-1..], row)
            },
            false,
        ),
    ];
    for (way, (grow, prepends)) in ways.into_iter().enumerate() {
        on_own_stream(|_| {
            let start = evaluated(Array::zeros(&[1, ROW], DType::F32));
            let out = (1..COUNT).fold(start.clone(), |out, row| grow(&out, &(&start + row)));
            let added = added_peak(|| eval(&out).unwrap());
            assert!(added <= 5 * out.nbytes(), "way {way} takes {added} bytes for {}", out.nbytes());
            let want: Vec<f32> = (0..COUNT).map(|row| if prepends { COUNT - 1 - row } else { row } as f32).collect();
            assert_eq!((floats(&out.min(1)), floats(&out.max(1))), (want.clone(), want));
        });
    }
}
