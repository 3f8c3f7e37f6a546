//! A slow disk, made with a cgroup.

use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::measure::shell;

/// What cloud hosts are sold by default.
pub const BYTES_PER_SECOND: u64 = 125 << 20;

/// Limits reads and writes, each to [`BYTES_PER_SECOND`], on the disk that holds a directory.
pub struct Throttle(PathBuf);

impl Throttle {
    pub fn of_disk_under(dir: &Path) -> anyhow::Result<Self> {
        // Limits are set on whole disks, and not on partitions.
        let script = "cd -P /sys/dev/block/$(findmnt -rno MAJ:MIN -T .); test ! -e partition || cd ..; cat dev";
        let (disk, name) = (shell(dir, script)?.out, format!("dz-bench-{}", std::process::id()));
        let (disk, rate, v1) = (disk.trim(), BYTES_PER_SECOND, Path::new("/sys/fs/cgroup/blkio"));
        let (parent, limits) = match v1.exists() {
            true => (
                v1,
                ["read", "write"].map(|it| {
                    (format!("blkio.throttle.{it}_bps_device"), format!("{disk} {rate}"))
                }),
            ),
            false => (
                Path::new("/sys/fs/cgroup"),
                ["r", "w"].map(|it| ("io.max".into(), format!("{disk} {it}bps={rate}"))),
            ),
        };
        let throttle = Self(parent.join(name));
        std::fs::create_dir(&throttle.0).context("a slow disk takes a cgroup")?;
        for (file, limit) in limits {
            std::fs::write(throttle.0.join(&file), limit)
                .with_context(|| format!("setting {file}"))?;
        }
        Ok(throttle)
    }

    /// Puts the shell that runs it, and all that it starts, under the limit.
    pub fn enter(&self) -> String {
        format!("echo $$ > {}/cgroup.procs;", self.0.display())
    }
}

impl Drop for Throttle {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(&self.0);
    }
}
