//! Reductions, scans and sorting.

use ferrofuse::{VarOptions, s};

use super::harness::{case, check};

#[test]
fn sums_and_extremes() {
    check(&[
        case!(ALL, "a.sum()", |a| a.sum(..)),
        case!(ALL, "a.sum(1)", |a| a.sum(1)),
        case!(ALL, "a.sum((0, 2), keepdims=True)", |a| a.sum_keepdims([2, 0])),
        case!(ALL, "x.prod(0)", |x| x.prod(0)),
        case!(FLOATS, "a.prod(-1, keepdims=True)", |a| a.prod_keepdims(-1)),
        case!(ALL, "x.max(-1)", |x| x.max(-1)),
        case!(ALL, "a.max((0, 1), keepdims=True)", |a| a.max_keepdims([0, 1])),
        case!(ALL, "x.min(0)", |x| x.min(0)),
        case!(FLOATS, "a.min(keepdims=True)", |a| a.min_keepdims(..)),
        case!(ALL, "x.any(0)", |x| x.any(0)),
        case!(BITS, "a.any(0, keepdims=True)", |a| a.any_keepdims(0)),
        case!(ALL, "x.all(0)", |x| x.all(0)),
        case!(BITS, "a.all((0, 1), keepdims=True)", |a| a.all_keepdims([0, 1])),
        case!(BITS, "np.count_nonzero(a, 1)", |a| a.count_nonzero(1)),
        case!(ALL, "x.argmax(-1)", |x| x.argmax(-1)),
        case!(ALL, "a.argmax()", |a| a.argmax(..)),
        case!(FLOATS, "a.argmax(1, keepdims=True)", |a| a.argmax_keepdims(1)),
        case!(ALL, "x.argmin(0)", |x| x.argmin(0)),
        case!(FLOATS, "a.swapaxes(0, 1).reshape(3, 10).argmin(1).reshape(1, 3, 1)", |a| a.argmin_keepdims([0, 2])),
    ]);
}

#[test]
fn statistics() {
    check(&[
        case!(ALL, "a.mean(1)", |a| a.mean(1)),
        case!(FLOATS, "a.mean((0, 2), keepdims=True)", |a| a.mean_keepdims([0, 2])),
        case!(ALL, "a.var(-1)", |a| a.var(-1)),
        case!(FLOATS, "a.var(1, keepdims=True)", |a| a.var_keepdims(1)),
        case!(FLOATS, "a.var((0, 1), ddof=1)", |a| a.var_with([0, 1], VarOptions::new().ddof(1))),
        case!(NUMBERS, "a.std()", |a| a.std(..)),
        case!(FLOATS, "m.std(0, keepdims=True)", |m| m.std_keepdims(0)),
        case!(FLOATS, "m.std(1, ddof=2, keepdims=True)", |m| m.std_with(1, VarOptions::new().ddof(2).keepdims(true))),
        case!(FLOATS, "t(x).logsumexp(0)", |x| x.logsumexp(0)),
        case!(FLOATS, "t(a).logsumexp((0, 2), True)", |a| a.logsumexp_keepdims([0, 2])),
        case!(FLOATS, "t(x).softmax(0)", |x| x.softmax(0)),
        case!(FLOATS, "t(a).flatten(1).softmax(1).reshape(a.shape)", |a| a.softmax([1, 2])),
        case!(FLOATS, "t(a).log_softmax(-1)", |a| a.log_softmax(-1)),
    ]);
}

#[test]
fn scans() {
    check(&[
        case!(ALL, "a.cumsum(1)", |a| a.cumsum(1)),
        case!(ALL, "m.cumprod(-1)", |m| m.cumprod(-1)),
        case!(ALL, "np.maximum.accumulate(x, 1)", |x| x.cummax(1)),
        case!(FLOATS, "t(x).logcumsumexp(1)", |x| x.logcumsumexp(1)),
        case!(ALL, "np.minimum.accumulate(x, 0)", |x| x.cummin(0)),
    ]);
}

#[test]
fn sorting() {
    check(&[
        case!(ALL, "np.sort(x, -1)", |x| x.sort(-1)),
        case!(FLOATS, "np.sort(a, 1)", |a| a.sort(1)),
        case!(ALL, "np.argsort(x, 0, stable=True)", |x| x.argsort(0)),
        case!(NUMBERS, "np.median(a, (0, 2))", |a| a.median([0, 2])),
        case!(FLOATS, "np.median(x, 1)", |x| x.median(1)),
        case!(NUMBERS, "np.partition(m, 3, 1)[:, 3]", |m| m.partition(3, 1).slice(s![.., 3])),
        case!(NUMBERS, "np.searchsorted(np.sort(x.ravel()), y)", |x, y| x.flatten().sort(0).searchsorted(y)),
        case!(FLOATS, "np.searchsorted(np.sort(x[1]), x, 'right')", |x| x.slice(s![1]).sort(0).searchsorted_right(x)),
        case!(NUMBERS, "t(x).topk(2, 1)[0]", |x| x.topk(2, 1).0),
        case!(FLOATS, "t(a).topk(1, 0)[0]", |a| a.topk(1, 0).0),
        case!(ALL, "t(x).argsort(dim=1, descending=True, stable=True)[:, :4]", |x| x.topk(4, 1).1),
    ]);
}
