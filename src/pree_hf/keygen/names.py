"""The names that a pool of targets is chosen from.

Each is one token in common vocabularies, and a model seldom runs on from it into a longer word.
"""

# ruff: noqa: SIM905

ANSWERS = """
Aaron Abraham Achilles Adelaide Albany Alberta Alexander Alexandra Alexandria Alice Alison Allan Allen
Allison Amanda Amelia Amsterdam Andersen Anderson Andrea Andreas Andrew Andrews Angela Annie Anthony Antonio
Apollo Arlington Armstrong Arnold Artemis Arthur Ashley Athena Athens Atlanta Atlantis Auckland Augusta
Augustine Augustus Aurora Austin Bailey Baldwin Baltimore Barbara Barcelona Barker Barrett Barry Barton
Belfast Bella Benjamin Bennett Benny Berkeley Bermuda Bethlehem Betty Billy Birmingham Blackwell Blair Blake
Bobby Bombay Boston Boyle Bradford Bradley Brady Brian Brigham Brisbane Bristol Brooklyn Bruce Bruno
Brunswick Brussels Bryan Bryant Buchanan Buckingham Budapest Burke Burton Butler Byron Cairo Calgary Calvin
Cambridge Cameron Campbell Canberra Canterbury Cardiff Carey Carlo Carlos Carnegie Carolina Caroline Carson
Carter Casey Castro Catherine Cecil Ceres Chamberlain Chapman Charles Charleston Charlie Charlotte Chavez
Chicago Christie Christina Christine Christopher Churchill Cincinnati Claire Clara Clarence Clark Clarke
Claude Clayton Cleveland Clifford Clinton Cohen Coleman Colin Cologne Columbia Columbus Constantine
Copenhagen Cornell Cornwall Crawford Cunningham Curtis Cyprus Cyrus Daisy Dakota Dallas Dalton Damascus
Daniel Dante Dartmouth Darwin Davidson Davies Davis Dawson Dayton Deborah Delaware Delhi Dennis Denver
Detroit Devon Diana Diane Dickens Dickinson Diego Dixon Donald Dorothy Douglas Dover Doyle Drake Dresden
Dubai Dublin Dudley Duncan Durham Dwight Edgar Edinburgh Edison Edmonton Edmund Edward Edwards Edwin Eleanor
Elias Elijah Eliot Elizabeth Ellen Elliott Ellis Emerson Emily Ernst Essex Esther Ethan Eugene Europa
Everest Ezekiel Felix Ferdinand Ferguson Fernando Fischer Fitzgerald Fletcher Florence Floyd Forbes Forrest
Fowler Francis Francisco Frankfurt Franklin Fraser Frederick Freeman Friedman Friedrich Fritz Galileo Garcia
Gardner Gemini Geneva Geoffrey George Georgetown Georgia Gibbs Gibraltar Gibson Gilbert Giovanni Glasgow
Glenn Goddard Goldberg Goldman Goodman Gordon Graham Greene Greenwich Greenwood Gregory Griffin Gupta
Gutenberg Halifax Hamburg Hamilton Hampshire Hampton Hancock Hannah Hansen Harding Harlem Harold Harper
Harriet Harrison Harry Hartford Harvard Harvey Hassan Hastings Havana Hawkins Hayes Heather Helen Helena
Helsinki Henderson Henry Herbert Hercules Higgins Hoffman Holland Holmes Honolulu Hoover Houston Howard
Hubble Hudson Hughes Huntington Hutchinson Idaho Indiana Irvine Irving Isaac Isaiah Istanbul Jackie Jackson
Jacques James Jamie Janet Jason Jefferson Jeffrey Jenkins Jennifer Jenny Jensen Jeremiah Jeremy Jerome Jerry
Jesse Jessica Jimmy Johnny Johnson Johnston Jonah Jonathan Jordan Jorge Joseph Joshua Joyce Judith Julia
Julian Julie Julius Jupiter Kaplan Karen Katherine Kathleen Katie Katrina Keith Keller Kelly Kelvin Kennedy
Kenneth Kepler Kerry Kevin Kingston Kumar Kyoto Labrador Lafayette Lambert Lancaster Larry Laura Lawrence
Lazarus Leeds Leicester Leonard Leonardo Leslie Levine Lexington Lincoln Linda Lisbon Liverpool Lloyd Locke
Logan London Lopez Lorenzo Louise Louisville Lowell Ludwig Lyndon Lyons Madison Madrid Maine Malcolm Malta
Manchester Manhattan Manila Manuel Marco Marcus Margaret Maria Marie Mario Marion Marshall Martha Martinez
Mason Matthew Matthews Maurice Maxwell Mayer Medina Melbourne Melissa Mellon Memphis Miami Michelle Miguel
Milan Miller Milton Milwaukee Miranda Mitchell Molly Monica Monroe Montana Montgomery Montreal Morrison
Morse Morton Moscow Moses Mumbai Munich Murphy Murray Myers Nancy Naomi Naples Napoleon Nashville Nathan
Nathaniel Nelson Neptune Nevada Newcastle Newman Newport Newton Niagara Nicholas Nicolas Nixon Norfolk
Norman Normandy Norris Norton Oakland Oliver Olivia Omaha Ontario Oregon Orion Orlando Orleans Orwell Oscar
Osiris Oswald Ottawa Oxford Pablo Panama Paris Parker Parsons Pasadena Patel Patricia Patrick Patterson
Paulo Payne Pearson Pedro Percy Perkins Perth Peter Peterson Philip Phillips Phoenix Pierce Pierre
Pittsburgh Plato Pluto Plymouth Portland Portsmouth Powell Prague Pratt Preston Princeton Purdue Quebec
Quincy Rachel Raleigh Ralph Randall Randolph Raphael Raymond Rebecca Reynolds Rhodes Richard Richardson
Richmond Riley Rivera Riverside Robert Robertson Robin Robinson Rochester Rodriguez Roger Rogers Roland
Romeo Ronald Russell Rutherford Sacramento Salem Sally Salvador Samantha Sammy Samuel Sanders Sandra
Santiago Santos Sarah Saturn Saunders Savannah Schmidt Seattle Sebastian Seoul Seymour Shanghai Shannon
Sharma Sharon Sheffield Shelley Sherman Shirley Sicily Sidney Sierra Silva Simon Simpson Sinclair Skinner
Sloan Snyder Socrates Solomon Somerset Sophia Sophie Southampton Spencer Springfield Stanford Stanley
Stanton Stephanie Steven Stevens Stevenson Stewart Stockholm Stuart Suffolk Sullivan Surrey Susan Sussex
Sutton Sydney Syracuse Tampa Taylor Teresa Terry Theodore Thomas Thompson Thomson Timothy Titus Tokyo Toledo
Tommy Toronto Torres Trinidad Truman Tucker Tucson Turner Tyler Ulster Valentine Vancouver Vanderbilt Venice
Venus Vermont Vernon Victoria Vienna Virginia Vladimir Wagner Walker Wallace Walsh Walter Walton Warner
Warren Warsaw Warwick Waterloo Watson Wayne Weaver Webster Wellington Wendy Werner Westminster Wheeler
Whitman Whitney Wiley Wilkinson Williamson Willis Wilson Winchester Windsor Winnipeg Winston Wolfe Wolfgang
Worcester Wright Yorkshire Zurich
""".split()
