// A worker that places boxes and routes edges, so that a large graph never freezes the page.

import { Graph, layout } from "./vendor/dagre.esm.js";

onmessage = ({ data: { boxes, edges }, ports: [reply] }) => {
  const graph = new Graph({ multigraph: true });
  const ranker = boxes.length > 150 ? "tight-tree" : "network-simplex";
  graph.setGraph({ nodesep: 16, edgesep: 8, ranksep: 26, ranker });
  for (const { id, width, height } of boxes) graph.setNode(id, { width, height });
  edges.forEach(({ from, to }, number) => graph.setEdge(from, to, {}, number));
  try {
    layout(graph);
    reply.postMessage({
      size: graph.graph(),
      centres: boxes.map(({ id }) => graph.node(id)),
      routes: edges.map(({ from, to }, number) => graph.edge(from, to, number).points),
    });
  } catch (error) {
    reply.postMessage({ error: error.message });
  }
};
