// Each panel sets itself up when it is imported.

import "./account.js";
import "./files.js";
import "./kept.js";
import "./terminal-panel.js";
import "./turns.js";
import "./uploads.js";
import { openFromAddress } from "./threads.js";

openFromAddress();
