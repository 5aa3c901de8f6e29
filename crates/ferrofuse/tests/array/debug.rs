//! What `FERROFUSE_DEBUG` prints. It is read once, so the test runs itself in another process.

use std::process::Command;

use ferrofuse::{Array, compile, eval, grad};

use crate::support::noisy;

const FIRST_LINE: u32 = line!() + 2;
fn loss(w: &Array) -> Array {
    let hidden = noisy(&[40, 24], 1).matmul(w);
    hidden.softmax(-1).square().sum(..)
}

#[test]
fn timed_kernels_name_their_ops_and_lines() {
    if std::env::var("FERROFUSE_DEBUG").is_ok_and(|topics| topics == "time") {
        return eval(&(loss(&noisy(&[24, 32], 2)), compile(grad(loss)).call(&noisy(&[24, 32], 2)))).unwrap();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", "debug::timed_kernels_name_their_ops_and_lines", "--nocapture"]);
    let printed = String::from_utf8(child.env("FERROFUSE_DEBUG", "time").output().unwrap().stderr).unwrap();
    let at = |line: u32| format!("at {}:{}", file!(), FIRST_LINE + line);
    for expected in [format!(": matmul {}", at(0)), format!("gradient of matmul {}", at(0)), at(1), "softmax".into()] {
        assert!(printed.contains(&expected), "no `{expected}` in:\n{printed}");
    }
    assert!(printed.lines().all(|line| !line.contains("/src/")), "{printed}");
}
