//! Writes what the libraries and the server log to standard error.

use std::fmt;

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

const LEVEL_VARIABLE: &str = "FERROFUSE_LOG";

/// An event as a line like the command's own notices.
struct Line;

/// Does nothing if the program has a subscriber of its own.
pub fn start() {
    let level = std::env::var(LEVEL_VARIABLE).ok().filter(|level| !level.is_empty());
    let level = level.map_or(Ok(LevelFilter::INFO), |level| level.parse()).unwrap_or_else(|_| {
        notice!("warning: {LEVEL_VARIABLE} must be off, error, warn, info or debug");
        LevelFilter::INFO
    });
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).event_format(Line);
    let subscriber = tracing_subscriber::registry().with(lines).with(Targets::new().with_target("ferrofuse", level));
    tracing::subscriber::set_global_default(subscriber).ok();
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Line {
    fn format_event(&self, context: &FmtContext<S, N>, mut line: Writer, event: &Event) -> fmt::Result {
        if crate::output::is_mute() {
            return Ok(());
        }
        line.write_str(match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        })?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
