// One JSON object a line in each direction, matched by id.
import { createInterface } from "node:readline";
import { minutes } from "./minutes";

createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, input } = JSON.parse(line);
  console.log(JSON.stringify({ id, output: minutes(input) }));
});
