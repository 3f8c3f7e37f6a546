//! `dz-recorder manual`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap_complete::{Generator, Shell};

/// Write man pages and shell completions
#[derive(clap::Args)]
pub struct Args {
    /// Laid out as /usr/share is, so ~/.local/share installs them for one user
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

impl Args {
    pub fn run(self, recorder: clap::Command) -> anyhow::Result<ExitCode> {
        let programs = [
            ("dz-recorder", recorder),
            #[cfg(feature = "rows")]
            ("dz-recorder-load", <crate::load::Cli as clap::CommandFactory>::command()),
        ];
        let dir =
            |name: &str| fs_err::create_dir_all(self.out.join(name)).map(|()| self.out.join(name));
        for (name, command) in programs {
            let mut command = command.name(name).bin_name(name).version(crate::VERSION);
            clap_mangen::generate_to(command.clone(), dir("man/man1")?)?;
            command.build();
            for (shell, place) in [
                (Shell::Bash, "bash-completion/completions"),
                (Shell::Zsh, "zsh/vendor-completions"),
                (Shell::Fish, "fish/vendor_completions.d"),
            ] {
                let mut script = Vec::new();
                shell.try_generate(&command, &mut script)?;
                // For bash, clap_complete 4.6 spells a hyphen in the program's name in two ways, and
                // then completes nothing after a subcommand.
                let script = String::from_utf8(script)?.replace("dz__subcmd__", "dz__");
                fs_err::write(dir(place)?.join(shell.file_name(name)), script)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
