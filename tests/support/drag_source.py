"""A small window from which the given files can be dragged. Prints where to grab it."""

import sys
from pathlib import Path

import gi

gi.require_version("Gtk", "3.0")
gi.require_version("Gdk", "3.0")
from gi.repository import Gdk, GLib, Gtk  # noqa: E402 - the versions must be chosen first

uris = [Path(path).as_uri() for path in sys.argv[1:]]
handle = Gtk.Button(label="Files")
handle.drag_source_set(Gdk.ModifierType.BUTTON1_MASK, [], Gdk.DragAction.COPY)
handle.drag_source_add_uri_targets()
handle.connect("drag-data-get", lambda _widget, _context, data, *_: data.set_uris(uris))
handle.connect("drag-end", lambda *_: GLib.timeout_add(500, Gtk.main_quit))
window = Gtk.Window(default_width=120, default_height=120)
window.add(handle)
window.move(1240, 740)
window.connect("map-event", lambda *_: print(1300, 800, flush=True))
window.show_all()
Gtk.main()
