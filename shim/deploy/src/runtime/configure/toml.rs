//! A TOML file that keeps its comments and its layout when it is changed.

use std::path::{Path, PathBuf};

use toml_edit::{DocumentMut, Item, Table, TableLike, Value};

use super::file;

pub struct Document {
    pub file: PathBuf,
    content: DocumentMut,
    original: String,
    is_changed: bool,
}

impl Document {
    pub fn parse(file: &Path, text: &str) -> Result<Self, String> {
        let mut content: DocumentMut = text
            .parse()
            .map_err(|why| format!("{file:?} is no valid TOML; mend it first\n{why}"))?;
        // Otherwise a file that has only comments would get them after what is added.
        if content.is_empty() && !text.trim().is_empty() {
            let comments = content.trailing().as_str().unwrap_or_default().trim_end().to_owned();
            content.decor_mut().set_prefix(comments + "\n");
            content.set_trailing("");
        }
        Ok(Self { file: file.into(), content, original: text.into(), is_changed: false })
    }

    /// Another file that the engine reads.
    pub fn load(file: &Path) -> Result<Self, String> {
        Self::parse(file, &file::read(file).map_err(|why| why.to_string())?)
    }

    pub fn is_empty(&self) -> bool {
        self.content.is_empty()
    }

    pub fn get(&self, keys: &[&str]) -> Option<&Item> {
        keys.iter().try_fold(self.content.as_item(), |item, key| item.get(key))
    }

    pub fn strings(&self, keys: &[&str]) -> Vec<&str> {
        self.get(keys)
            .and_then(Item::as_array)
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect()
    }

    /// Sets a key, and creates the tables above it as needed. A replaced value's comment is kept.
    pub fn set(
        &mut self,
        tables: &[&str],
        key: &str,
        value: impl Into<Value>,
    ) -> Result<(), String> {
        let mut table: &mut dyn TableLike = self.content.as_table_mut();
        for name in tables {
            if !table.contains_key(name) {
                let mut new = Table::new();
                new.set_implicit(true);
                table.insert(name, Item::Table(new));
            }
            let inner = table.get_mut(name).and_then(Item::as_table_like_mut);
            table = inner.ok_or_else(|| format!("its `{name}` is no table; mend it first"))?;
        }
        let mut value = value.into();
        match table.get_mut(key).and_then(Item::as_value_mut) {
            Some(old) => {
                *value.decor_mut() = old.decor().clone();
                *old = value;
            }
            None => _ = table.insert(key, Item::Value(value)),
        }
        self.is_changed = true;
        Ok(())
    }

    pub fn set_if_missing(
        &mut self,
        tables: &[&str],
        key: &str,
        value: impl Into<Value>,
    ) -> Result<(), String> {
        if self.get(&[tables, &[key]].concat()).is_none() {
            self.set(tables, key, value)
        } else {
            Ok(())
        }
    }

    /// The file's new text. An edited text is parsed again as a check.
    pub fn text(&self) -> Result<String, String> {
        // Podman and containerd 2 reject a byte order mark, and the editor leaves it out.
        if !self.is_changed && !self.original.starts_with('\u{feff}') {
            return Ok(self.original.clone());
        }
        let mut text = self.content.to_string();
        if self.original.contains("\r\n") && !self.original.replace("\r\n", "").contains('\n') {
            text = text.replace("\r\n", "\n").replace('\n', "\r\n");
        }
        Self::parse(&self.file, &text).map(|_| text)
    }
}
