"""Prints the tray's menu as JSON, or clicks the item with the given id."""

import json
import sys

from gi.repository import Gio, GLib

MENU = "/org/ayatana/NotificationItem/tray_icon_tray_app_perch/Menu"
bus = Gio.bus_get_sync(Gio.BusType.SESSION)


def call(name, path, interface, method, arguments=None):
    # One of the app's bus names never answers, so the time-out is short.
    flags = Gio.DBusCallFlags.NO_AUTO_START
    return bus.call_sync(name, path, interface, method, arguments, None, flags, 700).unpack()


def flatten(children, prefix=""):
    for number, properties, below in children:
        label = prefix + properties.get("label", "")
        yield label, {"id": number, "checked": properties.get("toggle-state") == 1}
        yield from flatten(below, f"{label} > ")


(names,) = call("org.freedesktop.DBus", "/", "org.freedesktop.DBus", "ListNames")
for name in (name for name in names if name[0] == ":" and name != bus.get_unique_name()):
    try:
        everything = GLib.Variant("(iias)", (0, -1, []))
        _, (_, _, items) = call(name, MENU, "com.canonical.dbusmenu", "GetLayout", everything)
    except GLib.Error:
        continue
    for number in sys.argv[1:]:
        click = GLib.Variant("(isvu)", (int(number), "clicked", GLib.Variant("s", ""), 0))
        call(name, MENU, "com.canonical.dbusmenu", "Event", click)
    print(json.dumps(dict(flatten(items))))
    break
