//! Reports usage errors as clap does, with the status 2.

use std::fmt::Display;
use std::str::FromStr;

use clap::error::ErrorKind;

/// Ends the command for arguments that do not go together.
pub fn wrong(problem: impl Display) -> ! {
    clap::Error::raw(ErrorKind::ArgumentConflict, format!("{problem}\n")).exit()
}

/// A parser for one field of the library's options, which leaves it to them to `check` the value.
pub fn checked<Options: Default, T: FromStr<Err: Into<anyhow::Error>> + Copy>(
    check: fn(&Options) -> ferrofuse_lm::Result<()>,
    set: fn(&mut Options, T),
) -> impl Fn(&str) -> anyhow::Result<T> + Clone {
    move |text| {
        let mut options = Options::default();
        let value = text.parse().map_err(Into::into)?;
        set(&mut options, value);
        check(&options)?;
        Ok(value)
    }
}
