//! What `FERROFUSE_DEBUG` prints. It is read once, so the test runs itself in another process.

use std::process::Command;

use ferrofuse::{Array, compile, eval, grad, scan};

use crate::support::noisy;

const FIRST_LINE: u32 = line!() + 2;
fn loss(w: &Array) -> Array {
    let hidden = noisy(&[40, 24], 1).matmul(w);
    hidden.softmax(-1).square().sum(..)
}
fn recurrence(w: &Array) -> Array {
    let step = |h: &Array, x: &Array| ((h.matmul(w) + x).tanh(), ());
    scan(step, &noisy(&[4, 24], 3), &noisy(&[5, 4, 24], 4)).0
}

#[test]
fn timed_kernels_name_their_ops_and_lines() {
    if std::env::var("FERROFUSE_DEBUG").is_ok_and(|topics| topics == "time") {
        eval(&recurrence(&noisy(&[24, 24], 5))).unwrap();
        return eval(&(loss(&noisy(&[24, 32], 2)), compile(grad(loss)).call(&noisy(&[24, 32], 2)))).unwrap();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", "debug::timed_kernels_name_their_ops_and_lines", "--nocapture"]);
    let printed = String::from_utf8(child.env("FERROFUSE_DEBUG", "time").output().unwrap().stderr).unwrap();
    let at = |line: u32| format!("at {}:{}", file!(), FIRST_LINE + line);
    let of_loss = [format!(": matmul {}", at(0)), format!("gradient of matmul {}", at(0)), at(1), "softmax".into()];
    for expected in
        of_loss.into_iter().chain([format!("scan {}\n{:17}each step: ", at(5), ""), format!("tanh {}", at(4))])
    {
        assert!(printed.contains(&expected), "no `{expected}` in:\n{printed}");
    }
    assert!(printed.lines().all(|line| !line.contains("/src/")), "{printed}");
}
