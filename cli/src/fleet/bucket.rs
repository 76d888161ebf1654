//! An archive in an S3-compatible bucket.
//!
//! `receipts/ID` is a manifest. `traces/TIME/` holds the blocks, by digest, of the receipts whose windows end within
//! one hour, and an empty `ID.receipt` for each of those. From `TIME` on, anybody may delete all of that.

use crate::http::RUNTIME;
use anyhow::{Context, ensure};
use commitllm::provider::{Block, Blocks, Held, Manifest, Shelf};
use commitllm::wire::ReceiptId;
use commitllm::{Error, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

const HOUR: u64 = 3600;

#[derive(Clone)]
pub struct Bucket(Arc<dyn ObjectStore>);

/// When a receipt's blocks may go. An opening that began within the window has an hour to end.
pub fn expiry(manifest: &Manifest) -> u64 {
    manifest.open_until().next_multiple_of(HOUR) + HOUR
}

fn manifest_path(id: impl std::fmt::Display) -> Path {
    format!("receipts/{id}").into()
}

fn block_path(expiry: u64, block: &Block) -> Path {
    format!("traces/{expiry}/{}", hex::encode(block.digest)).into()
}

/// The cause names the bucket, so it goes to the log and not to the client.
fn failure(error: object_store::Error) -> Error {
    crate::report::log(&error);
    match error {
        object_store::Error::NotFound { .. } => Error::Failed("the archive is damaged: a page is missing".into()),
        _ => Error::Busy("the archive cannot be reached".into()),
    }
}

impl Bucket {
    /// Takes `s3://BUCKET/PREFIX`, and all else from the `AWS_` variables.
    pub fn open(url: &str) -> anyhow::Result<Self> {
        let place =
            url.trim().strip_prefix("s3://").context("write the bucket as s3://BUCKET or s3://BUCKET/PREFIX")?;
        let (name, prefix) = place.split_once('/').unwrap_or((place, ""));
        ensure!(!name.is_empty(), "{url} names no bucket");
        // Clients and the archiver both ask again.
        let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
        let store = AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retry).build()?;
        Ok(Self(Arc::new(PrefixStore::new(store, prefix))))
    }

    pub async fn put_block(&self, expiry: u64, block: &Block, bytes: Vec<u8>) -> object_store::Result<()> {
        self.0.put(&block_path(expiry, block), bytes.into()).await.map(drop)
    }

    /// Call it once the blocks are there.
    pub async fn put_manifest(&self, manifest: &Manifest) -> object_store::Result<()> {
        self.0.put(&format!("traces/{}/{}.receipt", expiry(manifest), manifest.id()).into(), Vec::new().into()).await?;
        self.0.put(&manifest_path(manifest.id()), manifest.archived().into()).await.map(drop)
    }

    /// Deletes what has expired, and returns how many objects that was.
    pub async fn sweep(&self) -> object_store::Result<usize> {
        let mut count = 0;
        for hour in self.0.list_with_delimiter(Some(&"traces".into())).await?.common_prefixes {
            if hour.filename().and_then(|name| name.parse().ok()).is_none_or(|expiry: u64| expiry > commitllm::now()) {
                continue;
            }
            let paths: Vec<_> = self.0.list(Some(&hour)).map_ok(|object| object.location).try_collect().await?;
            let manifests =
                paths.iter().filter_map(|path| path.filename()?.strip_suffix(".receipt")).map(manifest_path);
            // The manifests go first, since nothing else says which they are.
            for paths in [manifests.collect(), paths] {
                count += paths.len();
                self.0.delete_stream(stream::iter(paths).map(Ok).boxed()).try_for_each(async |_| Ok(())).await?;
            }
        }
        Ok(count)
    }
}

impl Shelf for Bucket {
    fn find(&self, id: ReceiptId) -> Result<Option<Held>> {
        let manifest = match RUNTIME.block_on(async { self.0.get(&manifest_path(id)).await?.bytes().await }) {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            bytes => Manifest::decode(&bytes.map_err(failure)?)?,
        };
        Ok(Some(Held { blocks: Box::new(Hour(self.clone(), expiry(&manifest))), manifest }))
    }

    fn release(&self, id: ReceiptId) -> Result<()> {
        RUNTIME.block_on(self.0.delete(&manifest_path(id))).map_err(failure)
    }
}

/// The blocks that have one expiry.
struct Hour(Bucket, u64);

impl Blocks for Hour {
    fn read(&self, wanted: &[(Block, Range<usize>)]) -> Result<Vec<Vec<u8>>> {
        let read = async |(block, range): &(Block, Range<usize>)| {
            let bytes = self
                .0
                .0
                .get_range(&block_path(self.1, block), range.start as u64..range.end as u64)
                .await
                .map_err(failure)?;
            let is_whole = bytes.len() == range.len();
            is_whole
                .then(|| bytes.into())
                .ok_or_else(|| Error::Failed("the archive is damaged: a page is cut short".into()))
        };
        RUNTIME.block_on(stream::iter(wanted).map(read).buffered(32).try_collect())
    }
}
