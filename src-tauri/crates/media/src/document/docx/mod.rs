//! Word documents, as Markdown with pictures: the body, then notes, comments, headers and footers.

mod labels;
mod package;
mod runs;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use image::RgbImage;
use perch_ledger::Ledger;
use perch_prompt::{Filter, ImageFile, Size, resize};

use self::labels::Labels;
use self::package::{Element, Link, Package, damaged};
use super::{Block, MAX_SIDE, Picture, PictureKind, Source};
use crate::{Error, Result, invalid};

/// The kinds of part that follow the body, each with its heading.
const APPENDICES: [(&str, &str); 5] = [
    ("footnotes", "Footnotes"),
    ("endnotes", "Endnotes"),
    ("comments", "Comments"),
    ("header", "Page header"),
    ("footer", "Page footer"),
];

struct Writer {
    package: Package,
    labels: Labels,
    /// Of the part that is being read.
    links: HashMap<String, Link>,
    shown: HashSet<String>,
    blocks: Vec<Block>,
    /// How many tables the text is in.
    table_depth: usize,
}

pub(super) fn read(path: &Path) -> Result<Vec<Block>> {
    let mut package = Package::open(path)?;
    let main = package.links("")?.into_values().find(|link| link.kind == "officeDocument");
    let main = main.map_or("word/document.xml".into(), |link| link.target);
    let body = package.xml(&main)?.filter(|root| &*root.name == "document").ok_or_else(|| {
        invalid("It is an archive, a spreadsheet or a presentation, and not a Word document. Attach its files one by one, or save it as PDF or CSV.")
    })?;
    let links = package.links(&main)?;
    let parts = |kind: &str| {
        let own = links.values().filter(|link| link.kind == kind && !link.is_external);
        let mut names: Vec<_> = own.map(|link| link.target.clone()).collect();
        names.sort();
        names
    };
    let mut settings = |kind| match parts(kind).first() {
        Some(name) => package.xml(name).map(Option::unwrap_or_default),
        None => Ok(Element::default()),
    };
    let labels = Labels::new(settings("styles")?, settings("numbering")?);
    let appendices = APPENDICES.map(|(kind, heading)| (parts(kind), heading));
    let (shown, blocks) = Default::default();
    let mut writer = Writer { package, labels, links, shown, blocks, table_depth: 0 };
    writer.element(&body)?;
    drop(body);
    for (names, heading) in appendices {
        writer.appendix(&names, heading)?;
    }
    Ok(writer.blocks)
}

pub(super) fn draw(path: &Path, name: &str, size: Size) -> Result<RgbImage> {
    let bytes = Package::open(path)?.bytes(name)?.unwrap_or_default();
    let file = ImageFile::new(bytes).map_err(damaged)?;
    // The reader's allocator keeps the limit here.
    let room = Ledger::unlimited().reserve(file.decode_bytes());
    let room = room.map_err(|shortfall| Error::System(shortfall.to_string()))?;
    file.decode(&room).and_then(|pixels| resize(&pixels, size, Filter::Bicubic)).map_err(damaged)
}

impl Writer {
    /// Leaves out parts that are blank, or repeat another.
    fn appendix(&mut self, names: &[String], heading: &str) -> Result<()> {
        let (mut whole, mut seen) = (std::mem::take(&mut self.blocks), Vec::new());
        for name in names {
            self.links = self.package.links(name)?;
            let root = self.package.xml(name)?.unwrap_or_default();
            self.element(&root)?;
            let own = std::mem::take(&mut self.blocks);
            let is_blank =
                |block: &Block| matches!(block, Block::Text(text) if text.trim().is_empty());
            if !own.iter().all(is_blank) && !seen.contains(&own) {
                whole.push(Block::Text(format!("\n[{heading}]\n")));
                whole.extend(own.iter().cloned());
                seen.push(own);
            }
        }
        self.blocks = whole;
        Ok(())
    }

    fn write(&mut self, text: &str) {
        match self.blocks.last_mut() {
            Some(Block::Text(last)) => *last += text,
            _ => self.blocks.push(Block::Text(text.into())),
        }
    }

    /// A table's row stays on one line.
    fn end_line(&mut self) {
        self.write(if self.table_depth > 0 { " " } else { "\n" });
    }

    fn children(&mut self, parent: &Element) -> Result<()> {
        parent.children.iter().try_for_each(|child| self.element(child))
    }

    fn enclosed(&mut self, [before, after]: [&str; 2], element: &Element) -> Result<()> {
        self.write(before);
        self.children(element).map(|()| self.write(after))
    }

    fn element(&mut self, element: &Element) -> Result<()> {
        let id = element.attribute("id").unwrap_or_default();
        match &*element.name {
            "t" => self.write(&element.text),
            "r" => self.enclosed(runs::marks(element), element)?,
            "sym" => self.write(&runs::symbol(element)),
            "tab" | "ptab" => self.write("\t"),
            "br" | "cr" => self.end_line(),
            "noBreakHyphen" => self.write("-"),
            "p" => {
                let label = self.labels.next(element);
                self.enclosed([&label, ""], element)?;
                self.end_line();
            }
            "tr" => {
                self.table_depth += 1;
                self.enclosed(["", "|"], element)?;
                self.table_depth -= 1;
                self.end_line();
            }
            "tc" => self.enclosed(["| ", ""], element)?,
            "hyperlink" => {
                let link = self.links.get(id).filter(|link| link.is_external);
                let address = link.map(|link| format!(" <{}>", link.target)).unwrap_or_default();
                self.enclosed(["", &address], element)?;
            }
            "footnoteReference" | "endnoteReference" | "commentReference" => {
                self.write(&format!("[{} {id}]", element.name.trim_end_matches("Reference")));
            }
            // Those with a type are the lines that set notes apart.
            "footnote" | "endnote"
                if element.attribute("type").is_some_and(|own| own != "normal") => {}
            kind @ ("footnote" | "endnote" | "comment") => {
                self.enclosed([&format!("[{kind} {id}]: "), ""], element)?;
            }
            // The parts of a formula.
            "sup" => self.enclosed(["^(", ")"], element)?,
            "sub" => self.enclosed(["_(", ")"], element)?,
            "num" => self.enclosed(["(", ")"], element)?,
            "den" => self.enclosed(["/(", ")"], element)?,
            "rad" => self.enclosed(["√(", ")"], element)?,
            "d" => self.enclosed(["(", ")"], element)?,
            "nary" => {
                self.enclosed([element.value(&["naryPr", "chr"]).unwrap_or("∫"), ""], element)?
            }
            "blip" => self.picture(element.attribute("embed").or(element.attribute("link")))?,
            "imagedata" => self.picture(element.attribute("id"))?,
            "chart" => self.blocks.push(Block::Unreadable("a chart".into())),
            "relIds" => self.blocks.push(Block::Unreadable("a SmartArt diagram".into())),
            "altChunk" => self.blocks.push(Block::Unreadable("an embedded document".into())),
            // Deleted text, a second copy for older programs, and formatting.
            "del" | "moveFrom" | "Fallback" | "pPr" | "rPr" | "sectPr" => {}
            _ => self.children(element)?,
        }
        Ok(())
    }

    fn picture(&mut self, id: Option<&str>) -> Result<()> {
        let Some(link) = id.and_then(|id| self.links.get(id)) else { return Ok(()) };
        if link.is_external {
            self.blocks.push(Block::Unreadable("a picture that is linked from elsewhere".into()));
            return Ok(());
        }
        let name = link.target.clone();
        if !self.shown.insert(name.clone()) {
            self.write("[The same picture as before]");
            return Ok(());
        }
        let bytes = self.package.bytes(&name)?.ok_or_else(|| damaged("a picture is missing"))?;
        self.blocks.push(match ImageFile::new(bytes) {
            Ok(file) => Block::Picture(Picture {
                kind: PictureKind::Figure,
                size: file.size().within(MAX_SIDE),
                source: Source::Entry(name),
            }),
            Err(_) => Block::Unreadable("a picture in a format that Perch does not read".into()),
        });
        Ok(())
    }
}
