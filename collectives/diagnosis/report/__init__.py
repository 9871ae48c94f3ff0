"""The HTML report: one file, whose charts plotly.js draws in the browser.

`page.py` writes the text, and embeds the library and the data. `figures.py` and `graph.py` describe
the fixed charts. `operations.py` packs the records, from which `report.js` draws the timeline.
"""
