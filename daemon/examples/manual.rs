//! Writes the man pages and shell completions under a folder laid out like `/usr/share`.

use std::fs::create_dir_all;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

fn main() -> Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).context("usage: manual FOLDER")?);
    for (command, section) in [(quorumd::service::Cli::command(), "8"), (quorumd_ctl::Cli::command(), "1")] {
        let mut command = command.disable_help_subcommand(true);
        command.build();
        man_pages(&command, section, &share.join(format!("man/man{section}")))?;
        let name = command.get_name().to_owned();
        for (shell, folder, file) in [
            (Shell::Bash, "bash-completion/completions", name.clone()),
            (Shell::Zsh, "zsh/vendor-completions", format!("_{name}")),
            (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, &name, &mut script);
            create_dir_all(share.join(folder))?;
            std::fs::write(share.join(folder).join(file), script)?;
        }
    }
    Ok(())
}

fn man_pages(command: &Command, section: &str, folder: &Path) -> Result<()> {
    create_dir_all(folder)?;
    let source = concat!("quorumd ", env!("CARGO_PKG_VERSION"));
    Man::new(command.clone()).section(section).source(source).generate_to(folder)?;
    command.get_subcommands().filter(|sub| !sub.is_hide_set()).try_for_each(|sub| man_pages(sub, section, folder))
}
