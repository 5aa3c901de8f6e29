//! Every `ferrofuse` command, for OLMo 2 as well as for the families that are built in.

mod olmo2;

fn main() -> std::process::ExitCode {
    ferrofuse_lm::register(olmo2::FAMILY);
    ferrofuse_cli::main()
}
