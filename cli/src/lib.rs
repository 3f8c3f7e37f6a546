//! The command lines of `dz-recorder` and `dz-recorder-load`.
#![forbid(unsafe_code)]

mod commands;
mod config;
#[cfg(feature = "rows")]
mod load;
mod logging;
mod notify;
mod signals;
mod text;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const COMMIT: &str = match option_env!("DZ_RECORDER_BUILD_COMMIT") {
    Some(commit) => commit,
    None => "unknown",
};

pub fn recorder_main() -> ExitCode {
    run("dz-recorder", COMMIT, commands::Cli::run)
}

#[cfg(feature = "rows")]
pub fn loader_main() -> ExitCode {
    run("dz-recorder-load", option_env!("DZ_LOADER_BUILD_COMMIT").unwrap_or(COMMIT), load::Cli::run)
}

/// The commands of `dz-recorder venue`, with `A` in place of the built-in adapter. It is serialised
/// only for `rows --state`.
pub fn venue_main<A>(name: &'static str) -> ExitCode
where
    A: dz_analysis::venue::Adapter + Default + serde::Serialize + serde::de::DeserializeOwned,
{
    run(name, COMMIT, commands::venue::Args::run_with::<A>)
}

fn run<C: Parser>(
    name: &'static str,
    commit: &str,
    main: fn(C) -> anyhow::Result<ExitCode>,
) -> ExitCode {
    let mut command =
        <C as CommandFactory>::command().name(name).version(format!("{VERSION} ({commit})"));
    let parsed = command.try_get_matches_from_mut(std::env::args_os());
    let outcome = match parsed.and_then(|matches| C::from_arg_matches(&matches)) {
        Ok(cli) => main(cli),
        Err(error) if error.use_stderr() => {
            let text = error.to_string();
            let usage = if text.contains("Usage:") {
                String::new()
            } else {
                format!("\n{}", command.render_usage())
            };
            text::say(&format!("{name}: {}{usage}", text.trim_start_matches("error: ")));
            return ExitCode::from(2);
        }
        Err(help) => help.print().map(|()| ExitCode::SUCCESS).map_err(Into::into),
    };
    logging::flush();
    outcome.unwrap_or_else(|error| {
        let kind = |cause: &(dyn std::error::Error + 'static)| match cause
            .downcast_ref::<serde_json::Error>()
        {
            Some(json) => json.io_error_kind(),
            None => cause.downcast_ref::<io::Error>().map(io::Error::kind),
        };
        // Whoever was reading has seen enough.
        if error.chain().any(|cause| kind(cause) == Some(io::ErrorKind::BrokenPipe)) {
            return ExitCode::SUCCESS;
        }
        text::say(&format!("{name}: {error:#}"));
        ExitCode::FAILURE
    })
}
