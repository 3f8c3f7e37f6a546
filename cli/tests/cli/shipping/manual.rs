//! The manual's links.

use std::path::Path;

use super::{ROOT, read};
use crate::rig::sh;

/// As GitHub makes it.
fn anchor(heading: &str) -> String {
    let kept = heading.chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
    kept.collect::<String>().trim().to_lowercase().replace(' ', "-")
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in sh(&format!("cd {ROOT}; ls *.md docs/*.md")).lines() {
        let text = read(page);
        let links = text.split("](").skip(1).filter_map(|it| Some(it.split_once(')')?.0));
        for link in links.filter(|it| !it.contains("://")) {
            let (name, heading) = link.split_once('#').unwrap_or((link, ""));
            let page = Path::new(ROOT).join(page);
            let target = if name.is_empty() { page.clone() } else { page.with_file_name(name) };
            let text = std::fs::read_to_string(&target).unwrap_or_default();
            let mut anchors = text.lines().filter(|it| it.starts_with('#')).map(anchor);
            if !target.exists() || !(heading.is_empty() || anchors.any(|it| it == heading)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
