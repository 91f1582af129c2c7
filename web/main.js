// The extension. ComfyUI imports every script in this folder, and only this one acts when it is imported.
import { app } from "../../scripts/app.js";
import { explainConfig } from "./config_node.js";
import { convert } from "./convert.js";
import { element } from "./dom.js";
import { watchErrors } from "./errors.js";
import { settleRestoredStates, untilUndone } from "./history.js";
import { dropMergeLora } from "./migrate.js";
import { showProgress } from "./progress.js";
import { Sidebar } from "./sidebar.js";

let sidebar;
const showReport = (view) => sidebar.show(view, untilUndone());
const commands = [
  {
    id: "ParallelDiT.Parallelise",
    label: "Parallelise this workflow",
    icon: "pi pi-microchip",
    function: () => convert("parallel", showReport),
  },
  {
    id: "ParallelDiT.Restore",
    label: "Use the stock loaders again",
    icon: "pi pi-replay",
    function: () => convert("stock", showReport),
  },
];

app.registerExtension({
  name: "ParallelDiT",
  commands,
  menuCommands: [{ path: ["Parallel DiT"], commands: commands.map((command) => command.id) }],
  getCanvasMenuItems: () => [null, ...commands.map((command) => ({ content: command.label, callback: command.function }))],
  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) }));
    sidebar = new Sidebar(commands);
    app.extensionManager.registerSidebarTab(sidebar.tab);
    showProgress();
    settleRestoredStates();
    watchErrors(() => sidebar.reveal());
  },
  nodeCreated(node) {
    if (node.comfyClass !== "ParallelDiTConfig") return;
    dropMergeLora(node);
    explainConfig(node);
  },
});
