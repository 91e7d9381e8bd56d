// A model behind TLS that offers HTTP/2 with 100 streams, as most gateways do.
// `crowded.cjs COUNT` holds its replies until so many requests wait, and answers with how many did.
const { readFileSync } = require("node:fs");
const { createSecureServer } = require("node:http2");

const waiting = [];
function release() {
  const message = { role: "assistant", content: `${waiting.length}` };
  for (const response of waiting.splice(0)) {
    response.setHeader("content-type", "application/json");
    response.end(JSON.stringify({ choices: [{ message, finish_reason: "stop" }] }));
  }
}

const [key, cert] = ["key.pem", "cert.pem"].map((name) => readFileSync(name));
const options = { key, cert, allowHTTP1: true, settings: { maxConcurrentStreams: 100 } };
const patience = setInterval(release, 20000);
const server = createSecureServer(options, (request, response) => {
  request.resume();
  patience.refresh();
  if (waiting.push(response) === Number(process.argv[2])) release();
});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
