// Opening config nodes that were saved with a merge_lora input. The editor stores a node's values by position.
const PLACE = 18;

/** Runs before the node takes its saved data. */
export function dropMergeLora(node) {
  const configure = node.configure;
  node.configure = function (saved, ...others) {
    const values = saved.widgets_values;
    // Only in that form is the value after this place a switch: today it is the name of the exchange.
    const hasIt = Array.isArray(values) && typeof values[PLACE + 1] === "boolean";
    const result = configure.call(this, hasIt ? { ...saved, widgets_values: values.toSpliced(PLACE, 1) } : saved, ...others);
    // This also removes a link to it, and moves the links to later inputs.
    const slot = this.inputs.findIndex((input) => input.name === "merge_lora");
    if (slot >= 0) this.removeInput(slot);
    return result;
  };
}
