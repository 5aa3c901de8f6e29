//! `ferrofuse chat` with a terminal, and with signals.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use signal_hook::consts::SIGINT;

use crate::run::ferrofuse;

const CHAT: &str = "chat chat --dtype f32 --json --max-tokens 8";
const MARK_PASTES: &str = "\x1b[?2004h";

#[test]
fn lines_and_pastes_that_come_ahead_of_their_prompt_are_all_answered() {
    let pty = nix::pty::openpty(None, None).unwrap();
    let (input, output) = (pty.slave.try_clone().unwrap(), pty.slave);
    let mut child = ferrofuse(CHAT).env("TERM", "xterm").stdin(input).stdout(output).spawn().unwrap();
    let (mut terminal, mut screen) = (File::from(pty.master), Vec::new());
    let mut keys = Some("one\rtwo\r\x1b[200~three\rfour\x1b[201~\r/exit\r");
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = terminal.read(&mut buffer) {
        screen.extend(&buffer[..count]);
        terminal.write_all(keys.take().unwrap_or_default().as_bytes()).unwrap();
    }
    assert!(child.wait().unwrap().success());
    let screen = String::from_utf8_lossy(&screen);
    assert_eq!(screen.matches(&format!("{MARK_PASTES}{{\"text\"")).count(), 3, "{screen:?}");
}

#[test]
fn sigint_ends_a_chat_that_waits_for_piped_input() {
    let mut child = ferrofuse(CHAT).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    input.write_all(b"Hello\n").unwrap();
    BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    // The first signal may still find it in the reply.
    let ends = |_| {
        Command::new("sh").arg("-c").arg(format!("kill -INT {}", child.id())).status().unwrap();
        std::thread::sleep(Duration::from_millis(50));
        child.try_wait().unwrap().is_some()
    };
    assert!((0..200).any(ends));
    assert_eq!(child.wait().unwrap().signal(), Some(SIGINT));
}
