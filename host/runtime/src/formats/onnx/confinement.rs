//! Keeps links from leading a model to weights that are not its own. A model from a stranger must
//! not be able to read any other file into its outputs, and an archive can bring links with it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::fs::{FileReader, Files, Uri};
use crate::{Code, Error, Result};

/// How the folder of each repository in a Hugging Face cache starts.
const REPOSITORY_KINDS: [&str; 4] = ["models--", "datasets--", "spaces--", "kernels--"];

/// The surroundings of one model, or of one tensor's file, or of one index of shards.
pub(in crate::formats) struct Confinement<'a> {
    pub files: &'a Files,
    pub model: &'a Uri,
    /// That of the file which was read as the model.
    identity: &'a [u8],
    /// The local folders that weights may really be under.
    roots: OnceLock<Result<Vec<PathBuf>>>,
}

impl<'a> Confinement<'a> {
    pub(in crate::formats) fn new(files: &'a Files, model: &'a Uri, identity: &'a [u8]) -> Self {
        Self { files, model, identity, roots: OnceLock::new() }
    }

    /// Opens what `location` names in the model's folder, by `open`, unless a link leads outside.
    pub(in crate::formats) fn open(
        &self,
        location: &[u8],
        open: impl FnOnce(&Uri) -> Result<FileReader>,
    ) -> Result<FileReader> {
        let uri = self.model.sibling(location);
        let Some(resolved) = self.files.resolve(&uri)? else {
            return self.open_without_links(location, open);
        };
        let roots = self.roots.get_or_init(|| self.find_roots()).as_ref().map_err(Error::clone)?;
        if !roots.iter().any(|root| resolved.path.starts_with(root)) {
            return Err(Error::invalid(format!(
                "{uri}: a link leads out of the model's folder, to {}; if those are its weights, \
                 move or copy them into the folder",
                Uri::from(&resolved.path)
            )));
        }
        let file = open(&uri)?;
        match self.files.stat(&resolved.held)?.identity == file.entry().identity {
            true => Ok(file),
            false => Err(changed(&uri)),
        }
    }

    fn open_without_links(
        &self,
        location: &[u8],
        open: impl FnOnce(&Uri) -> Result<FileReader>,
    ) -> Result<FileReader> {
        let uri = self.model.sibling(location);
        let file = open(&uri)?;
        if !self.files.may_have_links(&uri)? {
            return Ok(file);
        }
        for end in (0..=location.len()).filter(|&end| location.get(end).is_none_or(|&b| b == b'/'))
        {
            let step = self.model.sibling(&location[..end]);
            let entry = match self.files.stat(&step) {
                // Not every scheme describes its directories.
                Err(error) if error.code() == Code::NotFound && end < location.len() => continue,
                entry => entry?,
            };
            if entry.is_link {
                return Err(Error::invalid(format!(
                    "{step}: is a link, and this scheme cannot say whether it leads out of the \
                     model's folder; put the weights themselves there"
                )));
            }
            let opened = &file.entry().identity;
            if end == location.len() && !opened.is_empty() && entry.identity != *opened {
                return Err(changed(&uri));
            }
        }
        Ok(file)
    }

    /// A folder counts only if the model that was read is in it, since links may have changed since.
    fn find_roots(&self) -> Result<Vec<PathBuf>> {
        let is_model = |uri: Uri| self.files.stat(uri).is_ok_and(|it| it.identity == self.identity);
        let folder = (self.files.resolve(&self.model.parent())?)
            .filter(|folder| is_model(folder.held.join(self.model.file_name())))
            .ok_or_else(|| changed(self.model))?;
        let mut roots = hub_blobs(&folder.path);
        // A pipe, or a file that has been removed, resolves to a name that is not its own.
        let file = self.files.resolve(self.model)?;
        let file = file.filter(|it| is_model(it.held.clone()) && is_model((&it.path).into()));
        roots.extend(file.and_then(|file| Some(file.path.parent()?.to_owned())));
        roots.push(folder.path);
        roots.retain(|root| root.is_absolute());
        Ok(roots)
    }
}

/// For a folder under `CACHE/REPOSITORY/snapshots/COMMIT`, the `blobs` of that repository and those
/// that the cache shares. They are not resolved, so one that is itself a link admits nothing.
fn hub_blobs(folder: &Path) -> Vec<PathBuf> {
    let is_repository = |path: &&Path| {
        let name = path.file_name().unwrap_or_default().as_bytes();
        REPOSITORY_KINDS.iter().any(|kind| name.starts_with(kind.as_bytes()))
    };
    let snapshots = folder.ancestors().skip(1).filter(|path| path.ends_with("snapshots"));
    let repository = snapshots.filter_map(Path::parent).find(is_repository);
    repository.iter().flat_map(|it| it.ancestors().take(2)).map(|it| it.join("blobs")).collect()
}

fn changed(uri: &Uri) -> Error {
    Error::new(Code::Aborted, format!("{uri}: was replaced as it was being loaded; load it again"))
}
