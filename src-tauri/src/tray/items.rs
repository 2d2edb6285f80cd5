//! Brings the real menu in line with a plan. Replacing a menu closes it, so only what differs is
//! touched.

use std::collections::HashSet;

use tauri::menu::{
    CheckMenuItem, IsMenuItem, Menu, MenuItem, MenuItemKind, PredefinedMenuItem, Submenu,
};
use tauri::{AppHandle, Result, Wry};

use super::plan::{Node, Shape};

pub struct Item {
    key: String,
    label: String,
    /// `None` if a click may have changed it.
    is_checked: Option<bool>,
    native: MenuItemKind<Wry>,
    children: Vec<Item>,
}

#[derive(Clone, Copy)]
pub enum Parent<'a> {
    Root(&'a Menu<Wry>),
    Submenu(&'a Submenu<Wry>),
}

impl Parent<'_> {
    fn insert(self, item: &MenuItemKind<Wry>, index: usize) -> Result<()> {
        match self {
            Self::Root(menu) => menu.insert(item, index),
            Self::Submenu(menu) => menu.insert(item, index),
        }
    }

    fn remove(self, item: &MenuItemKind<Wry>) -> Result<()> {
        match self {
            Self::Root(menu) => menu.remove(item),
            Self::Submenu(menu) => menu.remove(item),
        }
    }
}

/// In a menu, a single ampersand marks a shortcut.
fn plain(text: &str) -> String {
    text.replace('&', "&&").replace(char::is_control, " ")
}

impl Item {
    fn new(app: &AppHandle, Node { key, label, shape }: &Node) -> Result<Self> {
        let (text, no_keys) = (plain(label), None::<&str>);
        let native = match shape {
            Shape::Separator => PredefinedMenuItem::separator(app)?.kind(),
            Shape::Text => MenuItem::new(app, text, false, no_keys)?.kind(),
            Shape::Button => MenuItem::with_id(app, key, text, true, no_keys)?.kind(),
            Shape::Check(_) => CheckMenuItem::with_id(app, key, text, true, false, no_keys)?.kind(),
            Shape::Submenu(_) => Submenu::new(app, text, true)?.kind(),
        };
        Ok(Self {
            key: key.clone(),
            label: label.clone(),
            is_checked: Some(false),
            native,
            children: Vec::new(),
        })
    }

    fn update(&mut self, app: &AppHandle, node: &Node) -> Result<()> {
        let is_renamed = self.label != node.label;
        match (&self.native, &node.shape) {
            (MenuItemKind::MenuItem(item), _) if is_renamed => item.set_text(plain(&node.label))?,
            (MenuItemKind::Check(item), &Shape::Check(is_checked)) => {
                if is_renamed {
                    item.set_text(plain(&node.label))?;
                }
                if self.is_checked.replace(is_checked) != Some(is_checked) {
                    item.set_checked(is_checked)?;
                }
            }
            (MenuItemKind::Submenu(menu), Shape::Submenu(nodes)) => {
                reconcile(app, Parent::Submenu(menu), &mut self.children, nodes)?
            }
            _ => {}
        }
        self.label.clone_from(&node.label);
        Ok(())
    }

    pub fn forget_checks(&mut self) {
        self.is_checked = None;
        self.children.iter_mut().for_each(Self::forget_checks);
    }
}

pub fn reconcile(
    app: &AppHandle,
    parent: Parent,
    items: &mut Vec<Item>,
    nodes: &[Node],
) -> Result<()> {
    let wanted: HashSet<&str> = nodes.iter().map(|node| &*node.key).collect();
    items
        .extract_if(.., |item| !wanted.contains(&*item.key))
        .try_for_each(|gone| parent.remove(&gone.native))?;
    for (index, node) in nodes.iter().enumerate() {
        if items.get(index).is_some_and(|item| item.key == node.key) {
            items[index].update(app, node)?;
            continue;
        }
        items
            .extract_if(index.., |item| item.key == node.key)
            .try_for_each(|moved| parent.remove(&moved.native))?;
        let mut item = Item::new(app, node)?;
        item.update(app, node)?;
        parent.insert(&item.native, index)?;
        items.insert(index, item);
    }
    Ok(())
}
