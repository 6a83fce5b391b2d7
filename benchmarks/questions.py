"""Questions for SmolLM2. Draft heads are trained on some topics, and measured on others."""

from functools import cache
from itertools import product

from transformers import AutoTokenizer

TEST_FORMS = (
    "Explain {} to a beginner.",
    "Write a short story about {}.",
    "Why does {} matter?",
    "Describe the history of {}.",
)
TEST_TOPICS = ["beekeeping", "glassmaking", "irrigation", "astronomy", "pottery", "forestry", "weaving", "cartography"]
TRAINING_FORMS = (*TEST_FORMS, "How does {} work?", "Give me some advice about {}.")
TRAINING_TOPICS = """
gravity, music, farming, chess, trade, weather, poetry, medicine, travel, cooking, language, money, electricity,
education, friendship, football, painting, sleep, democracy, the ocean, the moon, computing, photography, sailing,
mining, theatre, geometry, printing, fishing, navigation, architecture, recycling, baking, banking, biology, brewing,
calligraphy, camping, carpentry, chemistry, cinema, climbing, cycling, dancing, dentistry, diplomacy, drawing, ecology,
economics, engineering, evolution, fashion, fencing, gardening, genetics, geology, hiking, hunting, insurance,
journalism, knitting, law, literature, logic, magnetism, marketing, masonry, meditation, metalworking, meteorology,
nursing, nutrition, opera, papermaking, philosophy, physics, plumbing, psychology, radio, railways, robotics, rowing,
running, sculpture, sewing, shipbuilding, singing, skiing, statistics, surgery, swimming, taxation, teaching, tennis,
translation, vaccination, winemaking, woodworking, writing, yoga, zoology, algebra, anatomy, archaeology, archery,
aviation, basketball, birdwatching, blacksmithing, bookbinding, botany, boxing, bridge building, candle making,
cheesemaking, clockmaking, composting, cryptography, dairy farming, dyeing, embroidery, firefighting, first aid,
floristry, folklore, geography, golf, herding, horse riding, hygiene, jazz, jewellery, juggling, leatherwork,
linguistics, mathematics, microscopy, migration, mythology, oceanography, optics, origami, parenting, perfume, pharmacy,
programming, public speaking, puppetry, reading, refrigeration, rice growing, road building, sanitation, shoemaking,
soap making, sociology, solar power, space travel, storytelling, surfing, surveying, tailoring, tea, coffee, the
telephone, television, the internet, tourism, urban planning, volunteering, voting, wind power, wrestling, accounting,
acoustics, advertising, animation, anthropology, art, baseball, ballet, calculus, charity, chocolate, climate,
conservation, cricket, debate, design, diving, drumming, energy, ethics, exercise, exploration, fermentation, fire,
flight, foraging, friction, government, grammar, health, immunity, investing, justice, leadership, light, magic,
manufacturing, memory, milling, nature, negotiation, news, oil, penmanship, photosynthesis, plastic, politics, postal
service, probability, quarrying, rain, religion, research, rhetoric, salt, science, silk, soil, sound, spinning, steam
power, steel, sugar, technology, the compass, the sun, the wheel, timekeeping, transport, typography, water, wildlife
"""
load_tokenizer = cache(AutoTokenizer.from_pretrained)


def chat(text, answer=""):
    """The token ids of one turn, with the first words of its answer. All sizes of SmolLM2 have the same tokenizer."""
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    turn = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
    )
    return tokenizer.encode(turn + answer)


def for_testing():
    return [chat(form.format(topic)) for topic, form in product(TEST_TOPICS, TEST_FORMS)]


def for_training():
    topics = " ".join(TRAINING_TOPICS.split()).split(", ")
    return [chat(form.format(topic)) for topic, form in product(topics, TRAINING_FORMS)]
