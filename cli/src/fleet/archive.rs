//! `commitllm archive`: copies receipts from rings to a bucket. A ring keeps each until its copy is whole.

use super::bucket::{self, Bucket};
use crate::http::RUNTIME;
use crate::report::log;
use anyhow::{Result, ensure};
use clap::Args;
use commitllm::hash::Digest;
use commitllm::provider::{Folder, Shelf};
use commitllm::wire::ReceiptId;
use futures_util::{StreamExt, TryStreamExt, stream};
use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

#[derive(Args)]
pub struct Options {
    /// The server's --commitllm directory
    #[arg(long, value_name = "DIR")]
    ring: PathBuf,
    /// s3://BUCKET/PREFIX. The AWS_ variables give the endpoint and the credentials
    #[arg(long, value_name = "URL")]
    bucket: String,
    /// Copy what is there now, delete what has expired, and exit
    #[arg(long)]
    once: bool,
}

/// Receipts under way at once, and blocks of each.
const AT_ONCE: usize = 4;

struct Archiver {
    bucket: Bucket,
    /// The blocks that the bucket is known to have, by expiry. Requests with a common prefix share them.
    copied: Mutex<BTreeSet<(u64, Digest)>>,
    /// Receipts that have been reported as unreadable.
    unreadable: HashSet<ReceiptId>,
}

impl Archiver {
    /// Returns whether there was anything to copy.
    async fn copy(&self, folder: &Folder, id: ReceiptId) -> Result<bool> {
        let Some(held) = folder.find(id)? else { return Ok(false) };
        let (expiry, is_open) = (bucket::expiry(&held.manifest), commitllm::now() <= held.manifest.open_until());
        if is_open {
            let copy = async |part @ (block, _): (commitllm::provider::Block, _)| {
                if !self.copied.lock().expect("nothing panics with it").contains(&(expiry, block.digest)) {
                    self.bucket.put_block(expiry, &block, held.pack(part)?).await?;
                    self.copied.lock().expect("nothing panics with it").insert((expiry, block.digest));
                }
                anyhow::Ok(())
            };
            stream::iter(held.manifest.blocks()).map(Ok).try_for_each_concurrent(AT_ONCE, copy).await?;
            self.bucket.put_manifest(&held.manifest).await?;
        }
        folder.mark_archived(id)?;
        Ok(is_open)
    }

    /// Copies all that no archive has, and returns how many that was. One that is damaged does not hold up the others.
    async fn pass(&mut self, ring: &std::path::Path) -> Result<usize> {
        let (mut count, mut unreadable) = (0, HashSet::new());
        for folder in Folder::all(ring)? {
            let (own, folder) = (&*self, &folder);
            let mut copies = stream::iter(folder.unarchived()?)
                .map(async |id| (id, own.copy(folder, id).await))
                .buffer_unordered(AT_ONCE);
            while let Some((id, copied)) = copies.next().await {
                match copied {
                    Ok(is_copied) => count += usize::from(is_copied),
                    Err(error) if error.is::<object_store::Error>() => return Err(error),
                    Err(error) => {
                        if !self.unreadable.contains(&id) {
                            log(format_args!("receipt {id} stays in the ring: {error:#}"));
                        }
                        unreadable.insert(id);
                    }
                }
            }
        }
        self.unreadable = unreadable;
        Ok(count)
    }

    async fn sweep(&mut self) -> Result<()> {
        // Forgetting costs one more copy of each shared block, and keeps this small.
        self.copied = Mutex::default();
        match self.bucket.sweep().await? {
            0 => {}
            count => log(format_args!("deleted {count} objects that had expired")),
        }
        Ok(())
    }

    async fn keep_up(&mut self, ring: &std::path::Path) -> Result<()> {
        let (mut next_sweep, mut is_failing) = (Instant::now(), false);
        loop {
            let passed = self.pass(ring).await;
            match (&passed, is_failing) {
                (Err(error), false) => log(format_args!("the ring keeps its receipts until this passes: {error:#}")),
                (Ok(1..), true) => log("the bucket answers again"),
                _ => {}
            }
            is_failing = passed.as_ref().map_or(true, |&count| is_failing && count == 0);
            if Instant::now() >= next_sweep {
                next_sweep += Duration::from_secs(600);
                self.sweep()
                    .await
                    .unwrap_or_else(|error| log(format_args!("cannot delete what has expired: {error:#}")));
            }
            if !matches!(passed, Ok(1..)) {
                tokio::time::sleep(Duration::from_millis(if is_failing { 1000 } else { 100 })).await;
            }
        }
    }
}

pub fn run(Options { ring, bucket, once }: &Options) -> Result<()> {
    ensure!(ring.join("signing.key").is_file(), "{} is not a server's --commitllm directory", ring.display());
    let mut archiver = Archiver { bucket: Bucket::open(bucket)?, copied: Mutex::default(), unreadable: HashSet::new() };
    log(format_args!("archiving {} to {bucket}", ring.display()));
    if !once {
        return RUNTIME.block_on(archiver.keep_up(ring));
    }
    log(format_args!("copied {} receipts", RUNTIME.block_on(archiver.pass(ring))?));
    RUNTIME.block_on(archiver.sweep())?;
    ensure!(archiver.unreadable.is_empty(), "{} receipts could not be read", archiver.unreadable.len());
    Ok(())
}
