// What the server and the script exchange. Only the type checker reads this file.

/** A number, as the digits that were written. */
interface Digits {
  readonly rawJSON: string;
}

interface JSON {
  rawJSON(text: string): Digits;
  isRawJSON(value: unknown): value is Digits;
}

type Value = string | boolean | null | Digits | Value[] | Fields;

interface Fields {
  [name: string]: Value;
}

type Kind =
  | "any"
  | "boolean"
  | "choice"
  | "date"
  | "datetime"
  | "decimal"
  | "integer"
  | "json"
  | "list"
  | "number"
  | "object"
  | "text";

/** `FormField` in `forms.py`. */
interface FormField {
  name: string;
  label: string;
  kind: Kind;
  hint?: string;
  required?: boolean;
  nullable?: boolean;
  default?: Value;
  choices?: Value[];
  fields?: FormField[];
  entry?: FormField;
}

interface Question {
  id: string;
  kind: string;
  item: string;
  task: string;
  shown: Fields;
  draft: Fields | null;
  partlyHidden: string[];
  form: FormField[];
  outcomes: string[];
  deadline: string | null;
  /** The time until that deadline, when the server sent this. */
  msLeft: Digits | null;
  refusal: string | null;
  /** The fields of the last answer, if the run could not use it, and what was wrong with them. */
  refused: Fields;
  faults: Fault[];
  note: string | null;
  itemUrl: string;
  fileUrl: string;
  answerUrl: string;
}

interface Fault {
  path: (string | Digits)[];
  message: string;
}

interface Verdict {
  id: string;
  result: "saved" | "same" | "closed" | "refused";
  cause: string;
  faults: Fault[];
}

/** What a person has put into a field, exactly as they have left it. */
interface Typed {
  kind: Kind;
  isNull: boolean;
  text?: string;
  fields?: [string, Typed][];
  /** Each with its position in the draft, as text. A new one has none. */
  entries?: [string | null, Typed][];
}

/** The inside of a field: an input, or the fields of an object or a list. */
interface Control {
  element: HTMLElement;
  input?: HTMLElement;
  isChanged(): boolean;
  typed(): Partial<Typed>;
  /** Undefined if it is empty. Throws `InvalidInput`. */
  read(): Value | undefined;
  /** The editor of a field or an entry in it. */
  inner?(name: string): Editor | undefined;
}

/** A control with its label, its "No value" box, and room for a fault. */
interface Editor {
  element: HTMLElement;
  isChanged(): boolean;
  typed(): Typed;
  /** Shows what is wrong with it, if anything is, and then gives undefined. */
  read(): Value | undefined;
  show(path: string[], message: string): void;
}
