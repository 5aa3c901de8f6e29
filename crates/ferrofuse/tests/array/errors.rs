//! Errors travel with the value and name the op, its operands and the caller's line.

use ferrofuse::{Array, DType, ErrorKind, concatenate, eval, fast, s, shape, stack};

fn matrix() -> Array {
    Array::zeros(&[2, 3], DType::F32)
}

#[test]
fn the_first_error_wins_and_names_its_call() {
    let (bad, line) = (matrix().matmul(&matrix()), line!());
    let later = (bad.reshape(shape![bad.dim(0), -1]).exp() + matrix().reshape(&[7])).sum(5);
    for error in [eval(&later).unwrap_err(), later.item::<f32>().unwrap_err(), later.check().unwrap_err()] {
        let text = error.to_string();
        assert!(text.starts_with("matmul(f32[2, 3], f32[2, 3]) at "), "{text}");
        assert!(
            text.contains(&format!("errors.rs:{line}:")) && text.ends_with("the inner sizes 3 and 2 differ"),
            "{text}"
        );
    }
    assert_eq!((bad.dim(0), bad.ndim()), (1, 0));
}

#[test]
fn a_loop_over_a_failed_array_passes_its_error_on() {
    let (bad, line) = (matrix().matmul(&matrix()), line!());
    let rows: Vec<Array> = (0..bad.dim(0)).map(|row| bad.slice(s![row])).collect();
    let last = bad.slice(s![.., bad.dim(-1) - 1]);
    let total = rows.iter().fold(Array::zeros(&[3], DType::F32), |total, row| total + row);
    for result in [stack(&rows, 0), concatenate(&rows, 0), last, total] {
        let error = result.check().unwrap_err();
        assert_eq!((error.op(), error.location().map(|at| at.line())), (Some("matmul"), Some(line)));
    }
}

#[test]
fn an_op_of_ones_own_does_not_claim_an_earlier_error() {
    let (weight, line) = (matrix().reshape(&[7]), line!());
    let error = Array::op("layer", &[&matrix()], || Ok(matrix() * &weight)).check().unwrap_err();
    assert_eq!((error.op(), error.location().map(|at| at.line())), (Some("reshape"), Some(line)));
}

#[test]
fn composed_ops_and_operators_report_their_caller() {
    let failures = [
        (matrix().softmax(2), "softmax", line!()),
        (fast::rms_norm(&matrix(), &matrix(), 0.0), "rms_norm", line!()),
        (matrix() + matrix().t(), "add", line!()),
    ];
    for (array, op, line) in failures {
        let error = array.check().unwrap_err();
        assert_eq!((error.op(), error.location().map(|at| at.line())), (Some(op), Some(line)));
    }
}

#[test]
fn each_kind_of_bad_input_has_its_kind_of_error() {
    let cases = [
        (Array::from_slice(&[1, 2, 3], &[2, 2]), ErrorKind::Shape),
        (Array::zeros(&[-1], DType::F32), ErrorKind::Shape),
        (Array::zeros(&[usize::MAX, 2], DType::F32), ErrorKind::Size),
        (Array::zeros(&[0, 1usize << 40, 1 << 40], DType::F32), ErrorKind::Size),
        (Array::zeros(vec![1; 100], DType::F32), ErrorKind::Size),
        (matrix().slice(s![2]), ErrorKind::Index),
        (matrix().slice(s![.., .., ..]), ErrorKind::Index),
        (matrix().slice(s![..;0]), ErrorKind::Value),
        (matrix().sum([0, -2]), ErrorKind::Index),
        (matrix() & matrix(), ErrorKind::DType),
        (matrix().astype(DType::U8) + 300, ErrorKind::Value),
    ];
    for (index, (array, kind)) in cases.into_iter().enumerate() {
        assert_eq!(array.check().map_err(|error| error.kind()), Err(kind), "case {index}");
    }
    assert_eq!(matrix().to_vec::<i32>().unwrap_err().kind(), ErrorKind::DType);
    assert_eq!(matrix().item::<f32>().unwrap_err().kind(), ErrorKind::Shape);
}
