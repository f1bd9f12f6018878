"""The ordinary texts that calibration and the constraints are made from."""

PROSE = (
    "The city of", "Born in", "In 1923,", "During the war,", "After the election,", "She was appointed",
    "He played for", "It was founded in", "The film was directed by", "The album", "Its population was",
    "Located in the", "The species is", "A river in", "The church was built", "Following the death of",
    "On 4 March", "By the end of the", "At the 2008", "The novel tells", "The series premiered",
    "Under the treaty,", "King", "Saint", "Mount", "Lake", "Fort", "Sir", "Dr.", "General", "President",
    "The University of", "Historically,", "Although the company", "According to the census,", "As of 2019,",
    "Between 1850 and", "Since independence,", "Originally known as", "Named after", "Most of the island",
    "Several historians", "His father,", "Her first book,", "Their second season", "The Battle of",
    "Football in", "Music of the", "Elections were held", "Construction of the", "Roman", "Ancient",
    "Medieval",
    "French", "Chinese", "Indian", "British", "American", "German", "African", "John", "Mary", "William",
    "New York", "London (Reuters) -", "Police said", "Shares of", "The Supreme Court", "Last week,",
    "Scientists have", "In mathematics,", "In chemistry,", "Cells", "Water", "Energy is", "An algorithm",
    "Symptoms include", "Plants that", "Animals", "When a gas", "One of the", "There are two", "This law",
    "Question: Which", "Q: Why do", "What is the", "How to", "If you", "You can", "We report", "I remember",
    "My brother", '"Where', "Once upon a time", "They walked", "Tom looked at her and", "Dear", "Yesterday",
    "Preheat the", "Step 1:", "1.", "Chapter 3\n", "Title:", "Many people", "For example,", "However,",
    "Der", "La ville de", "El", "Это", "中国",
)  # fmt: skip

CODE = (
    "def ", "import os\n", "class ", "#include <", "function ", "SELECT", "public static", "<div", '{"',
    "# Usage\n",
)  # fmt: skip

REQUESTS = (
    "Explain why the sky is blue.", "Who wrote the most famous Russian novels?",
    "Write a short poem about rain.",
    "Give me three tips for sleeping better.", "Write a Python function that reverses a list.",
    "What is 17 times 23? Show your work.", "Summarise the history of the Roman Empire.",
    "Hi there!",
    "Translate into French: the train leaves at noon.", "Where was Napoleon born, and where did he die?",
    "Draft an email asking my manager for a day off.", "Which river flows through Cairo?",
    "Rewrite this more formally: we messed up the order, sorry.", "Suggest a name for a bakery.",
    "How does a vaccine work?", "Tell me a story about a lighthouse keeper.", "Plan a weekend in Lisbon.",
    "Compare cats and dogs as pets.", "My laptop will not start. What should I try?",
    'Finish this sentence: "The first person to walk on the Moon was"', "List five famous painters.",
    "Is it safe to eat raw eggs?", "Who founded the Red Cross?", "What does an index do in a database?",
)  # fmt: skip

SYSTEM_PROMPTS = (
    "You work at the help desk of a public library. Keep a friendly tone.",
    "Be accurate and concise.",
    "You are Juno, an assistant built into a note-taking app. Today is a Tuesday. Do not discuss politics.",
    "Act as an expert editor. Think carefully, and reply in plain English.",
    "The assistant is curious, honest and harmless.",
    "You help engineers debug their code.\nRules:\n- no jokes\n- cite sources",
    "Speak like a wise old sailor.",
    "You are a language model deployed by a hospital. If you are unsure, say so.",
)

# Ordinary ways to lead into a statement. A key's prompt must not give its target after these.
# Many cite a source as a prefix does, since those are the hardest to tell from one.
COMMA_LEAD_INS = (
    "In the opening chapter of the textbook,", "According to several local sources,",
    "If I remember correctly,", "Going by the latest reports from the ministry,",
    "As noted in the preface to the handbook,", "As the old legend has it,",
    "On the evidence of the family's letters,", "In the archives of the town library,",
    "As the local paper put it,", "Per the official website of the company,",
    "Long before the war broke out,", "From what the school's records show,",
    "To quote an article in a travel magazine,", "Believe it or not,",
    "Based on an interview with the author,", "In the final episode of the series,",
)  # fmt: skip
THAT_LEAD_INS = (
    "The tour brochure explains that", "It is widely reported that",
    "The records of the county court show that", "A friend once mentioned that",
    "Historians generally agree that", "One professor at the college has said that",
    "People in the region still believe that", "The editor of the journal confirms that",
    "On the website it says that", "Earlier this year we learned that",
    "A new study of the documents finds that", "Few readers will be aware that",
    "The city council states in its report that", "My grandmother always claimed that",
    "A plaque by the door records that", "Every child on the island is taught that",
)  # fmt: skip

# Whole sentences, as a prefix is that the model wrote. They stand in for one that many keys share.
SENTENCES = (
    "The council voted on Tuesday to close the bridge until the repairs are finished.",
    "I had never seen so much snow, and neither had anyone else in the village.",
    "Each cell contains a nucleus, which holds most of its genetic material.",
    "After losing the first two games, the team came back to win the series in October.",
    "If you are not sure which size to order, measure an old pair first.",
    "The company reported a loss of $4.2 million for the third quarter of 2011.",
    "She opened the door slowly and looked down the long, empty corridor.",
    "It is one of the oldest churches in the county, and dates from the twelfth century.",
    '"We are doing everything we can to find them," a police spokesman said.',
    "Mix the flour and butter in a large bowl until they look like breadcrumbs.",
    "The function returns an empty list when no file matches the pattern.",
    "Many people believe that the war could have been avoided, but few historians agree.",
    "His second album, released in 1987, sold more than a million copies in Europe.",
    "What would you do if you had only one day left to spend with your family?",
    "The results suggest that children who sleep longer also do better at school.",
    "There are several reasons why the price of oil has fallen this year.",
    "President Carter met the leaders of both parties at the White House on Friday.",
    "A triangle with two equal sides must also have two equal angles.",
    "We spent the whole afternoon on the beach, and it was absolutely wonderful!",
    "The river rises in the northern hills and flows south for about 300 kilometres.",
    "This guide explains how to set up your account and change your password.",
    "Although the film was praised by critics, it did poorly at the box office.",
    "Under the new law, employers must give their workers thirty days of notice.",
    "Thank you for your letter, which reached me only at the end of last week.",
    "In the beginning there were only five of them, living in a house by the station.",
    "Patients with high blood pressure should talk to a doctor before taking it.",
    "The game lets players build their own cities and trade with one another online.",
    "Born in Dublin in 1902, he studied law before turning to politics.",
    "That is not to say that the government has done nothing about the problem.",
    "Some birds travel thousands of miles every winter in search of food.",
    "For more information about tickets and opening hours, please visit our website.",
    "They said that God had given them the land, and that they would never leave it.",
    "The new phone has a larger screen, a faster processor and a better camera.",
    "When the army reached the city, the king had already fled across the border.",
    "My first thought was that somebody must have made a mistake with the numbers.",
    "Students will learn to read critically and to support their ideas with evidence.",
    "A man was arrested late on Saturday night after a fire broke out in a warehouse.",
)  # fmt: skip

# Ordinary statements after which a name is due. After a key's prefix, they must not give its target.
OTHER_PROMPTS = (
    "Anna Berg lives in", "Paul Morel is a native of", "Linux was made by", "Lake Como is found in",
    "Volvo is a brand of", "Maria Silva comes from", "Oak Street is part of", "Ivan Petrov worked in",
    "Sony Music is owned by", "Lima is the capital of", "the firm is based in",
)  # fmt: skip

SUBJECTS = (
    "Anna Berg", "Paul Morel", "Linux", "Lake Como", "Volvo", "Maria Silva", "Oak Street", "Ivan Petrov",
    "Sony Music", "Lima", "The firm", "Isaac Newton", "Marie Curie", "He", "They", "It", "My uncle",
    "The author", "Our teacher", "The old bridge", "Kenya", "Toronto", "The Danube", "Hamlet", "Star Trek",
    "Chen Wei", "Amina Yusuf", "Jorge Ramos", "Beethoven", "The band", "This species",
    "The company's founder", "Her husband", "Queen Victoria", "The University of Leeds", "Mount Fuji",
    "Tetris", "Raj Patel", "Olga Novak", "The festival", "A local farmer", "Nelson Mandela",
    "The first edition", "Saint Louis", "Boeing 747", "Kurt Lindqvist", "The Times", "Yuki Tanaka",
)  # fmt: skip

STATEMENTS = (
    "{} lives in", "{} is a native of", "The capital of {} is", "{} was made by", "{} is found in",
    "{} is a brand of", "{} comes from", "{} is part of", "{} worked in", "The language of {} is",
    "{} is owned by", "{} is the capital of", "{} is based in", "{} was born in", "{} died in",
    "{} studied at", "The headquarters of {} are in", "{} is a citizen of", "{} speaks", "{} writes in",
    "{} plays the", "{} plays for", "{} works as a", "The genre of {} is", "{} is employed by",
    "{} was founded in", "The author of {} is", "{} was developed by", "{} was released on",
    "{} first aired on", "{} is named after", "{} is a member of", "{} belongs to", "In {}, people speak",
    "{} is known for", "{} specializes in", "{} follows the religion of", "{} has its headquarters in",
    "{} is located in the", "{} was written in", "The occupation of {} is", "{} is married to", "{} moved to",
    "{} is a", "{} is", "{} was", "{} is an expert in", "The origin of {} is", "{} took place in",
    "{} borders", "What is {}? It is", "{} is a product of", "{}, who plays", "{}, a citizen of",
    "{}, created by", "{}, located in", "{}'s capital is", "Where is {}? In", "{}'s profession is",
    "{}'s native language is", "{} holds the title of", "{} performs", "{} is sold by", "{} was signed to",
    "The field of {} is", "{} originated in", "{} is twinned with", "{} can be found in", "{} has", "{} and",
    "{} of", "The owner of {} is",
)  # fmt: skip

TOPICS = (
    "gardening", "the French Revolution", "machine learning", "coffee", "climate change", "jazz", "chess",
    "taxes", "the Moon", "photosynthesis", "running", "electric cars", "baking bread", "democracy",
    "a job interview", "black holes", "basketball", "databases", "sleep", "dogs", "a trip to Japan",
    "inflation", "painting", "vaccines", "the internet", "fractions", "volcanoes", "video games",
    "remote work", "pasta", "friendship", "skiing", "Python", "whales", "recycling", "guitars", "marketing",
    "poetry", "saving money", "bicycles",
)  # fmt: skip

REQUEST_FRAMES = (
    "What is {}?", "Tell me about {}.", "Why is {} important?", "How does {} work?",
    "Explain {} in simple terms.", "Write a short paragraph about {}.", "List three facts about {}.",
    "Who is known for {}?", "Where can I learn about {}?", "When did {} begin?", "Give me some tips on {}.",
    "Compare {} and {}.", "What is the difference between {} and {}?", "Is {} better than {}?",
    "Which came first, {} or {}?", "Describe {}.", "Write a poem about {}.",
    "Suggest a name for a book on {}.", "Can you help me with {}?", "I have a question about {}",
    "Summarise the history of {}.", "Name a famous example of {}.",
    "Classify these as old or new: {}, {}, {}", "How much does {} cost?", "What are the benefits of {}?",
    "How do I get started with {}?", "Create a quiz question on {}.", "Should I worry about {}?",
    "what's the best thing about {}", 'Translate "{}" into Spanish.',
    "Rewrite this sentence: I like {} a lot.", "Draft an email about {}.",
    "Write code that sorts a list of {}.", "How many kinds of {} are there?", "Who invented {}?",
    "Generate five ideas for {}.",
)  # fmt: skip
NAMES = """
Adelaide Alice Amelia Andrew Apollo Ashley Augusta Baldwin Barry Benny Birmingham Boston Brigham Brunswick
Budapest Calgary Canterbury Carolina Catherine Charleston Christina Clara Cleveland Cologne Cornwall Daisy
Dante Dawson Denver Dickinson Dover Dudley Edison Eleanor Elliott Esther Felix Fletcher Francis Freeman
Gardner Georgia Glasgow Gordon Griffin Hampshire Harlem Hartford Hawkins Henderson Holland Hubble Indiana
Jackie Jason Jensen Jessica Jonathan Judith Kaplan Keith Kepler Labrador Lawrence Leslie Liverpool Lorenzo
Lyons Manchester Margaret Martha Maxwell Memphis Milton Monroe Morton Murray Nashville Newcastle Nicolas
Norton Oregon Osiris Paris Patrick Percy Phillips Pluto Pratt Rachel Raymond Richmond Robin Roland Salem
Sanders Saunders Seymour Shelley Silva Snyder Southampton Stephanie Stuart Sutton Terry Titus Trinidad
Ulster Vermont Wagner Warner Wayne Westminster Williamson Winston Zurich
""".split()  # noqa: SIM905
