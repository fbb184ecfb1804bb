// What page.cpp writes. Ops, tensors and groups are named by their positions, and -1 is none.

/** A position in `texts`. */
type TextId = number;

interface Op {
  name: TextId;
  group: number;
  facts: [TextId, TextId][];
  inputs: number[];
  outputs: number[];
  bytes?: number;
  /** Multiply-adds. */
  products?: number;
  stage?: number;
  guessed?: true;
  seconds?: number;
  ready?: TextId;
  /** For an op on the critical path, the one after it. */
  next?: number;
}

interface Tensor {
  title: TextId;
  type: TextId;
  strides: TextId;
  role: TextId;
  size: [elements: number, bytes: number];
  /** The group in which its box lies. */
  home: number;
  grad?: true;
  /** What it is a view of. */
  base?: number;
  /** How many other tensors its box stands for. */
  more?: number;
}

/** A call of a block, a run of equal calls, a loop or its step, or a part of one of those. */
interface Group {
  title: string;
  kind: TextId;
  parent: number;
  ops: [begin: number, end: number];
  sketch: number;
  slots: [kind: number, id: number][];
  repeats?: number;
  open?: true;
  checkpointed?: true;
  /** These two are set for a call. */
  config?: TextId;
  /** The seconds of forward, backward and recomputation, if the profile is of a step. */
  step?: [number, number, number];
  path?: TextId;
}

interface Sketch {
  places: [x: number, rank: number][];
  edges: [from: number, to: number, crossings: number[]][];
}

interface Tints {
  line: string;
  box: string;
  ground: string;
}

/** Memory over a training step. Its moments are each op's forward and then its backward, in reverse. */
interface MemoryCurve {
  /** The most bytes in each of some equal parts of the step. */
  points: number[];
  /** The moment of the peak. */
  peak: number;
  /** The bytes there in weights, activations, gradients and temporaries, which are the four uses. */
  byUse: number[];
  largest: [use: number, tensor: number, bytes: number][];
}

interface PageData {
  memory: MemoryCurve[];
  /** Sentences about the named dimensions, if there are any. */
  notes: string[];
  texts: string[];
  ops: Op[];
  tensors: Tensor[];
  groups: Group[];
  sketches: Sketch[];
  timed: boolean;
  color: number;
  look: {
    plain: Tints;
    stages: Tints[];
    heat: string[];
    percentiles: number[];
    percentages: number[];
  };
}
