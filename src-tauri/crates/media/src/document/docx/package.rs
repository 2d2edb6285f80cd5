//! A Word document's archive: its XML parts as trees, and the links between them.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use perch_ledger::{Bytes, MIB};
use quick_xml::XmlVersion;
use quick_xml::escape::resolve_xml_entity;
use quick_xml::events::{BytesStart, Event};
use zip::ZipArchive;
use zip::result::ZipError;

use crate::{Error, Result, invalid, unreadable};

const MAX_PART_BYTES: u64 = 64 * MIB;
const MAX_DEPTH: usize = 200;

/// An XML element. Names are without their prefixes.
#[derive(Debug, Default)]
pub(super) struct Element {
    pub name: Box<str>,
    attributes: Vec<(Box<str>, Box<str>)>,
    pub children: Vec<Element>,
    pub text: String,
}

impl Element {
    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|own| &*own.0 == name).map(|own| &*own.1)
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Self> {
        self.children.iter().filter(move |child| &*child.name == name)
    }

    /// The first element down this path of names.
    pub fn at(&self, path: &[&str]) -> Option<&Self> {
        path.iter()
            .try_fold(self, |parent, name| parent.children.iter().find(|own| &*own.name == *name))
    }

    /// Word keeps most settings in an attribute of this name.
    pub fn value(&self, path: &[&str]) -> Option<&str> {
        self.at(path)?.attribute("val")
    }

    fn new(tag: &BytesStart) -> Option<Self> {
        let attributes = tag.attributes().map(|attribute| {
            let attribute = attribute.ok()?;
            let value = attribute.normalized_value(XmlVersion::Implicit1_0).ok()?;
            Some((attribute.key.local_name().into_inner().into(), value.into()))
        });
        let attributes = attributes.collect::<Option<_>>()?;
        Some(Self { name: tag.local_name().into_inner().into(), attributes, ..Self::default() })
    }

    /// `None` if it is malformed. No entity is expanded but XML's own five.
    pub fn parse(xml: &str) -> Option<Self> {
        let (mut reader, mut open) = (quick_xml::Reader::from_str(xml), vec![Self::default()]);
        reader.config_mut().expand_empty_elements = true;
        while open.len() <= MAX_DEPTH {
            match reader.read_event().ok()? {
                Event::Start(tag) => open.push(Self::new(&tag)?),
                Event::End(_) => {
                    let mut closed = open.pop()?;
                    closed.children.shrink_to_fit();
                    open.last_mut()?.children.push(closed);
                }
                Event::Text(text) => open.last_mut()?.text += &text,
                Event::CData(text) => open.last_mut()?.text += &text,
                Event::GeneralRef(name) => match name.resolve_char_ref().ok()? {
                    Some(character) => open.last_mut()?.text.push(character),
                    None => open.last_mut()?.text += resolve_xml_entity(&name)?,
                },
                Event::Eof => return open.pop().filter(|_| open.is_empty())?.children.pop(),
                _ => {}
            }
        }
        None
    }
}

/// What one part of the archive refers to.
#[derive(Debug)]
pub(super) struct Link {
    /// Such as `image` or `footnotes`.
    pub kind: String,
    /// A part's name or, if it is external, an address. That is never opened.
    pub target: String,
    pub is_external: bool,
}

pub(super) struct Package(ZipArchive<BufReader<File>>);

pub(super) fn damaged(cause: impl std::fmt::Display) -> Error {
    invalid(format!("The Word document is damaged ({cause})."))
}

impl Package {
    pub fn open(path: &Path) -> Result<Self> {
        let file = BufReader::new(File::open(path).map_err(unreadable)?);
        ZipArchive::new(file).map(Self).map_err(|_| damaged("its archive is broken or cut short"))
    }

    pub fn bytes(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        let entry = match self.0.by_name(name) {
            Err(ZipError::FileNotFound) => return Ok(None),
            Err(ZipError::UnsupportedArchive(ZipError::PASSWORD_REQUIRED)) => {
                return Err(invalid("The file is locked with a password. Save it without one."));
            }
            other => other.map_err(damaged)?,
        };
        let (stated, mut bytes) = (entry.size(), Vec::new());
        if stated > MAX_PART_BYTES {
            return Err(invalid(format!(
                "A part of the Word document expands to more than {}, which is the limit.",
                Bytes(MAX_PART_BYTES)
            )));
        }
        bytes.reserve_exact(stated as usize + 1);
        entry.take(stated + 1).read_to_end(&mut bytes).map_err(damaged)?;
        match bytes.len() as u64 == stated {
            true => Ok(Some(bytes)),
            false => Err(damaged("a part expands to another size than it states")),
        }
    }

    pub fn xml(&mut self, name: &str) -> Result<Option<Element>> {
        let parse = |bytes: Vec<u8>| {
            Element::parse(&encoding_rs::UTF_8.decode(&bytes).0)
                .ok_or_else(|| damaged("its XML is malformed, too deep, or defines entities"))
        };
        self.bytes(name)?.map(parse).transpose()
    }

    /// By their ids. The archive's own links are those of the part with no name.
    pub fn links(&mut self, part: &str) -> Result<HashMap<String, Link>> {
        let (folder, name) = part.split_at(part.rfind('/').map_or(0, |slash| slash + 1));
        let list = self.xml(&format!("{folder}_rels/{name}.rels"))?.unwrap_or_default();
        let link = |element: &Element| {
            let (target, kind) = (element.attribute("Target")?, element.attribute("Type")?);
            let is_external = element.attribute("TargetMode") == Some("External");
            let target = match target.strip_prefix('/').or(target.strip_prefix("../")) {
                _ if is_external => target.to_owned(),
                Some(from_root) => from_root.to_owned(),
                None => format!("{folder}{target}"),
            };
            let kind = kind.rsplit('/').next()?.to_owned();
            Some((element.attribute("Id")?.to_owned(), Link { kind, target, is_external }))
        };
        Ok(list.children.iter().filter_map(link).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn no_entity_of_the_documents_own_is_expanded() {
        let xml = r#"<!DOCTYPE a [<!ENTITY e SYSTEM "notes.txt">]><a>&e;</a>"#;
        assert!(Element::parse(xml).is_none());
        assert!(Element::parse(&("<a>".repeat(300) + &"</a>".repeat(300))).is_none());
    }

    proptest! {
        #[test]
        fn text_comes_back_and_a_cut_is_noticed(text in "[a<&\"é ]{0,12}", cut: prop::sample::Index) {
            let escaped = quick_xml::escape::escape(&text);
            let xml = format!(r#"<w:p><w:t w:val="{escaped}">{escaped}</w:t></w:p>"#);
            let root = Element::parse(&xml).unwrap();
            prop_assert_eq!((&*root.children[0].text, root.value(&["t"])), (&*text, Some(&*text)));
            prop_assert!(Element::parse(&xml[..xml.floor_char_boundary(cut.index(xml.len()))]).is_none());
        }
    }
}
