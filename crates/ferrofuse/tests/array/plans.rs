//! The plan cache: a cached plan must not serve a graph that differs in any way.

use std::sync::Arc;

use ferrofuse::{Array, custom_vjp, eval, grad, s};

use crate::support::{floats, on_own_stream};

fn vector() -> Array {
    Array::from([1.0f32, 2.0, 3.0, 4.0])
}

#[test]
fn scalars_views_and_shared_buffers_tell_graphs_apart() {
    on_own_stream(|_| {
        let evaluated_view = |x: &Array, start: usize| {
            let view = x.slice(s![start..start + 2]);
            eval(&view).map(|()| view).unwrap()
        };
        let (x, y) = (vector(), Array::from([10.0f32, 20.0, 30.0, 40.0]));
        for _ in 0..2 {
            assert_eq!([1.0, 2.0].map(|number| floats(&(&x + number))[0]), [2.0, 3.0]);
            assert_eq!([0, 1, 2].map(|start| floats(&-evaluated_view(&x, start))[0]), [-1.0, -2.0, -3.0]);
            assert_eq!(
                [&x, &y].map(|other| floats(&(evaluated_view(&x, 0) + evaluated_view(other, 2)))[0]),
                [4.0, 31.0]
            );
        }
    });
}

#[test]
fn a_plan_that_overwrites_a_donated_input_is_not_used_for_a_held_one() {
    on_own_stream(|_| {
        let negated = |x: Array| {
            let result = -&x;
            drop(x);
            floats(&result)[0]
        };
        let held = vector();
        assert_eq!([vector(), held.clone(), vector()].map(negated), [-1.0; 3]);

        let view = held.reshape(&[2, 2]);
        eval(&view).unwrap();
        let alone = vector().reshape(&[2, 2]);
        eval(&alone).unwrap();
        assert_eq!([alone, view].map(negated), [-1.0; 2]);
        assert_eq!(floats(&held), [1.0, 2.0, 3.0, 4.0]);
    });
}

#[test]
fn a_cached_plan_holds_no_array_and_no_closure() {
    on_own_stream(|stream| {
        let witness = Arc::new(());
        let moved = witness.clone();
        let through = custom_vjp(|x: &Array| x.exp(), move |_, g: &Array, _| g * Arc::weak_count(&moved));
        assert_eq!(floats(&grad(move |x: &Array| through(x).square().sum(..))(&vector())), [0.0; 4]);
        assert_eq!((Arc::strong_count(&witness), stream.memory().active), (1, 0));
    });
}
