//! Withdraws the notices whose causes are gone.

use perch_catalog::{Models, holds_models};

use crate::{Notice, Pool, Topic};

impl Pool {
    /// After a scan, which replaced `before`. It reads folders.
    pub(crate) fn withdraw_mended(&self, before: &Models) {
        let (now, missing, folders) =
            (self.catalog().models(), self.missing(), self.catalog().folders());
        let is_mended = |notice: &Notice| match &notice.topic {
            Some(Topic::Model(id)) => match (before.get(id), now.get(id)) {
                (Some(old), Some(new)) => old.version != new.version,
                (None, Some(_)) => true,
                (_, None) => missing.iter().all(|model| model.id != *id),
            },
            Some(Topic::EmptyFolder(path)) => {
                folders.iter().all(|folder| folder.path != *path) || holds_models(path)
            }
            Some(Topic::Download(_) | Topic::Feature(_) | Topic::Peer(_)) => false,
            None => self.catalog().has_mended(&notice.text),
        };
        let mended: Vec<Notice> = self.notifier().notices().into_iter().filter(is_mended).collect();
        self.notifier().dismiss(|notice| mended.contains(notice));
    }
}
