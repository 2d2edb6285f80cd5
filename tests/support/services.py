"""Stands in for a desktop's notification server and file manager, and prints each call."""

from gi.repository import Gio, GLib

SERVICES = {
    "org.freedesktop.Notifications": ("Notify", ["s", "u", "s", "s", "s", "as", "a{sv}", "i"]),
    "org.freedesktop.FileManager1": ("ShowItems", ["as", "s"]),
}


def answer(_bus, _sender, _path, _interface, method, arguments, call):
    print(method, arguments.unpack(), flush=True)
    call.return_value(None)


bus = Gio.bus_get_sync(Gio.BusType.SESSION)
for name, (method, types) in SERVICES.items():
    arguments = "".join(f'<arg type="{kind}"/>' for kind in types)
    interface = f'<interface name="{name}"><method name="{method}">{arguments}</method></interface>'
    xml = f"<node>{interface}</node>"
    bus.register_object(
        "/" + name.replace(".", "/"), Gio.DBusNodeInfo.new_for_xml(xml).interfaces[0], answer
    )
    daemon = ("org.freedesktop.DBus", "/", "org.freedesktop.DBus")
    bus.call_sync(*daemon, "RequestName", GLib.Variant("(su)", (name, 0)), None, 0, -1)
print("ready", flush=True)
GLib.MainLoop().run()
