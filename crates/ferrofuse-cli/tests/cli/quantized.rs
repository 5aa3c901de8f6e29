//! `--bits`, `convert` and `perplexity`.

use tempfile::TempDir;

use crate::run::{assert_fails, ferrofuse, json};

const MODEL: &str = "gguf/hybrid-Q8_0.gguf";

#[test]
fn a_converted_model_has_the_planned_size_and_the_perplexity_of_one_quantised_while_loading() {
    let out = TempDir::new().unwrap();
    let convert = || {
        let mut command = ferrofuse(&format!("convert {MODEL} --group-size 32 --out"));
        command.arg(out.path());
        command
    };
    let planned = json(&mut ferrofuse(&format!("plan {MODEL} --bits 4 --group-size 32 --context 64")));
    assert_eq!(json(&mut convert())["weight_bytes"], planned["weight_bytes"]);
    assert_fails(&mut convert(), 1, "not an empty folder");

    let converted = json(ferrofuse("perplexity --context 64").arg(out.path()).arg("template.jinja"));
    assert_eq!(
        converted,
        json(&mut ferrofuse(&format!("perplexity {MODEL} template.jinja --bits 4 --group-size 32 --context 64")))
    );
    assert!(converted["perplexity"].as_f64().unwrap() > 1.0);
}

#[test]
fn bad_arguments_are_named() {
    assert_fails(&mut ferrofuse(&format!("plan {MODEL} --bits 7")), 2, "--bits");
    assert_fails(&mut ferrofuse("plan missing.gguf"), 1, "there is no file missing.gguf");
    assert_fails(&mut ferrofuse("plan template.jinja"), 1, "not a GGUF file");
    assert_fails(&mut ferrofuse(&format!("perplexity {MODEL} missing.txt")), 1, "missing.txt");
}
