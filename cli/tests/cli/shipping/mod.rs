//! What is shipped around the binaries: the package, the units, the dashboards and the manual.

mod limits;
mod manual;
mod monitoring;
mod package;
mod service;
mod soak;
mod stored;

/// The repository.
const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn read(name: &str) -> String {
    std::fs::read_to_string(format!("{ROOT}/{name}")).unwrap()
}

/// A page's fenced blocks of one language.
fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|it| it.strip_prefix(language)?.strip_prefix('\n')).collect()
}
