"""A real Jupyter kernel, with what it shows."""

import sys


class Kernel:
    def __init__(self, lab):
        from jupyter_client.manager import KernelManager

        self.manager = KernelManager(transport="ipc", ip=str(lab.path / "k"))
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(cwd=str(lab.path), env=lab.env)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        self.messages = []

    def until(self, condition):
        while True:
            self.messages.append(message := self.client.get_iopub_msg(timeout=120))
            if condition(message):
                return message

    def until_shown(self, text):
        """Returns all that the displays then show."""
        self.until(lambda message: is_display(message) and text in self.shown())
        return self.shown()

    def shown(self):
        return "".join(latest((m["msg_type"], m["content"]) for m in self.messages).values())

    def outputs(self, cell):
        """Waits for the cell's end."""

        def own(message):
            return message["parent_header"].get("msg_id") == cell

        self.until(lambda m: own(m) and m["content"].get("execution_state") == "idle")
        return [(m["msg_type"], m["content"]) for m in self.messages if own(m)]

    def execute(self, source, cell_id):
        content = {"code": source, "silent": False, "allow_stdin": False}
        message = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id})
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def run(self, source, cell_id=None):
        outputs = self.outputs(self.execute(source, cell_id))
        assert [content for kind, content in outputs if kind == "error"] == []
        return outputs

    def value(self, source):
        (result,) = (content for kind, content in self.run(source) if kind == "execute_result")
        return result["data"]["text/plain"]

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def restart(self):
        self.manager.restart_kernel(now=True)
        self.client.wait_for_ready(120)


def is_display(message):
    return "display_data" in message["msg_type"]


def latest(outputs):
    """The HTML of each display, by its id."""
    displays = (content for kind, content in outputs if "display_data" in kind)
    return {c["transient"]["display_id"]: c["data"].get("text/html", "") for c in displays}
