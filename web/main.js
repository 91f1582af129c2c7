// The extension. ComfyUI imports every script in this folder, and only this one acts when it is imported.
import { app } from "../../scripts/app.js";
import { explainConfig } from "./config_node.js";
import { convert } from "./convert.js";
import { element } from "./dom.js";
import { watchErrors } from "./errors.js";
import { showProgress } from "./progress.js";
import { sidebarTab } from "./sidebar.js";

const commands = [
  {
    id: "ParallelDiT.Parallelise",
    label: "Parallelise this workflow",
    icon: "pi pi-microchip",
    function: () => convert("parallel"),
  },
  {
    id: "ParallelDiT.Restore",
    label: "Use the stock loaders again",
    icon: "pi pi-replay",
    function: () => convert("stock"),
  },
];

app.registerExtension({
  name: "ParallelDiT",
  commands,
  menuCommands: [{ path: ["Parallel DiT"], commands: commands.map((command) => command.id) }],
  getCanvasMenuItems: () => [null, ...commands.map((command) => ({ content: command.label, callback: command.function }))],
  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) }));
    app.extensionManager.registerSidebarTab(sidebarTab(commands));
    showProgress();
    watchErrors();
  },
  nodeCreated(node) {
    if (node.comfyClass === "ParallelDiTConfig") explainConfig(node);
  },
});
