//! Downloads through failures, redirects and proxies.

use super::mock::{Fault, MODEL, Request, Via};
use super::{Machine, assert_replies};
use crate::run::assert_fails;

const SHARD: &str = "model-00001-of-00002.safetensors";

#[test]
fn a_cut_download_never_poses_as_whole_and_is_resumed() {
    let machine = Machine::new();
    machine.hub.set_faults(|request| request.is_download().then_some(Fault::Cut(100)));
    assert_fails(&mut machine.ask(MODEL), 1, "run the command again");
    assert!(!machine.snapshot().join(SHARD).exists());
    assert_fails(machine.ask(MODEL).env("HF_HUB_OFFLINE", "1"), 1, "is not in the cache");

    machine.hub.set_faults(|_| None);
    assert_replies(&mut machine.ask(MODEL));
    assert!(machine.hub.take_requests().iter().any(|request| request.range.is_some_and(|(first, _)| first == 300)));
}

#[test]
fn a_server_that_ignores_ranges_gives_the_same_model() {
    let (machine, mut first) = (Machine::new(), true);
    machine.hub.set_faults(move |request| {
        Some(if request.is_download() && std::mem::take(&mut first) { Fault::Cut(100) } else { Fault::NoRanges })
    });
    assert_replies(&mut machine.ask(MODEL));
}

#[test]
fn a_damaged_file_of_any_kind_is_thrown_away() {
    for name in [SHARD, "config.json", "chat_template.jinja", "model.safetensors.index.json"] {
        let machine = Machine::new();
        let is_body = move |request: &Request| request.path.ends_with(name) && (name != SHARD || request.is_download());
        machine.hub.set_faults(move |request| is_body(request).then_some(Fault::Damaged));
        assert_fails(&mut machine.ask(MODEL), 1, "not those that the Hub announced");
        assert!(!machine.snapshot().join(name).exists());

        machine.hub.set_faults(|_| None);
        assert_replies(&mut machine.ask(MODEL));
    }
}

#[test]
fn a_passing_404_is_an_error_and_is_not_remembered() {
    for name in [SHARD, "chat_template.jinja", "tokenizer_config.json", "cursor=4"] {
        let machine = Machine::new();
        let missing = || Fault::Reply("404 Not Found\r\nx-error-code: EntryNotFound".to_owned());
        machine.hub.set_faults(move |request| request.path.ends_with(name).then(missing));
        assert_fails(&mut machine.ask(MODEL), 1, "404");
        machine.hub.set_faults(|_| None);
        assert_replies(&mut machine.ask(MODEL));
    }
}

#[test]
fn a_request_is_sent_again_after_a_failure_that_may_pass() {
    let machine = Machine::new();
    let reply = |head: &str| Fault::Reply(head.to_owned());
    let mut faults = vec![
        ("/revision/", reply("503 Service Unavailable")),
        ("/tree/", reply("429 Too Many Requests\r\nratelimit: \"api\";r=0;t=1")),
        ("/config.json", Fault::Dropped),
        ("/storage/", reply("429 Too Many Requests\r\nretry-after: 2")),
    ];
    machine.hub.set_faults(move |request| {
        faults.iter().position(|(path, _)| request.path.contains(path)).map(|index| faults.remove(index).1)
    });
    let output = machine.ask(MODEL).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{said}");
    let waits: Vec<&str> = said.lines().filter_map(|line| line.split("trying again in ").nth(1)).collect();
    assert_eq!(waits, ["0.25 s", "1 s", "0.25 s", "2 s"]);
}

#[test]
fn retries_end() {
    for (seconds, requests, mention) in [(0, 6, "429"), (3600, 1, "try again in 3600 s")] {
        let machine = Machine::new();
        machine.hub.set_faults(move |_| Some(Fault::Reply(format!("429 Too Many Requests\r\nretry-after: {seconds}"))));
        assert_fails(&mut machine.ask(MODEL), 1, mention);
        assert_eq!(machine.hub.take_requests().len(), requests);
    }
}

#[test]
fn the_token_follows_redirects_on_the_hub_and_goes_nowhere_else() {
    for absolute in [false, true] {
        let machine = Machine::new();
        machine.hub.state().token = Some("secret");
        let origin = if absolute { machine.hub.url.clone() } else { String::new() };
        machine.hub.set_faults(move |request| {
            let moved =
                format!("307 Temporary Redirect\r\nlocation: {origin}{}", request.path.replace("/old", "/chat"));
            request.path.contains("tiny/old").then_some(Fault::Reply(moved))
        });
        assert_fails(&mut machine.ask("tiny/old"), 1, "set HF_TOKEN");
        std::fs::write(machine.home.path().join("token"), "secret\n").unwrap();
        assert_fails(machine.ask("tiny/old").env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), 1, "gated");
        assert_replies(&mut machine.ask("tiny/old"));
        let to_storage = machine.hub.take_requests().into_iter().filter(|request| request.via == Via::Storage);
        assert_eq!(to_storage.map(|request| request.token).max(), Some(None));
    }
}

#[test]
fn what_is_no_hub_is_an_error_that_leaves_nothing_behind() {
    let machine = Machine::new();
    assert_fails(&mut machine.ask("tiny/typo"), 1, "check the name");
    machine.hub.set_faults(|request| Some(Fault::Reply(format!("302 Found\r\nlocation: {}", request.path))));
    assert_fails(&mut machine.ask(MODEL), 1, "redirects");
    machine.hub.set_faults(|_| Some(Fault::Reply("200 OK".to_owned())));
    assert_fails(&mut machine.ask(MODEL), 1, "is it a Hub?");
    assert_eq!(machine.home.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_proxy_is_used_or_is_an_error() {
    let machine = Machine::new();
    assert_fails(machine.ask(MODEL).env("all_proxy", "gopher://127.0.0.1"), 1, "an HTTP or SOCKS proxy");
    assert_fails(machine.ask(MODEL).env("HTTPS_PROXY", "not a URL"), 1, "HTTPS_PROXY");
    assert!(machine.hub.take_requests().is_empty());

    for (variable, scheme, no_proxy, via) in [
        ("all_proxy", "socks5", "", Via::Socks),
        ("HTTPS_PROXY", "socks5h", "", Via::Socks),
        ("all_proxy", "socks5", "127.0.0.1", Via::Hub),
    ] {
        let machine = Machine::new();
        let proxy = format!("{scheme}://{}", machine.hub.socks);
        assert_replies(machine.ask(MODEL).env(variable, proxy).env("NO_PROXY", no_proxy));
        let is_right = |request: &Request| request.via == via || (via, request.via) == (Via::Hub, Via::Storage);
        assert!(machine.hub.take_requests().iter().all(is_right));
    }
}

#[test]
fn two_downloads_at_once_both_succeed() {
    let machine = Machine::new();
    std::thread::scope(|scope| {
        scope.spawn(|| assert_replies(&mut machine.ask(MODEL)));
        assert_replies(&mut machine.ask(MODEL));
    });
}
